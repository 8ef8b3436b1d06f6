BEGIN TRANSACTION;
CREATE TABLE about (id TEXT, node TEXT, began REAL, alive REAL,
        last INTEGER, trimmed INTEGER, complete_since REAL, run INTEGER);
INSERT INTO "about" VALUES('cf7185280d1dbdf4','node-0',1790000000.0,1790007200.0,9,0,1790000000.0,1);
CREATE TABLE spans (sequence INTEGER PRIMARY KEY, id TEXT, kind TEXT, key TEXT,
        started REAL, ended REAL, data TEXT);
INSERT INTO "spans" VALUES(1,'24bb6f0a21af5bdb','placement','0000:18:00.0',1790000000.0,NULL,'{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3"}');
INSERT INTO "spans" VALUES(2,'f4e3e09f77df65f0','census','',1790000000.0,NULL,'{"machine": "i-0abc", "source": "gpuyard/agent", "serials": [["", "0012345678901"]]}');
INSERT INTO "spans" VALUES(4,'cfda154016c61e1e','busy','b',1790000000.0,1790003600.0,'{"tallies": [["0000:18:00.0", "vision/train", 3600, 1800]]}');
INSERT INTO "spans" VALUES(5,'50f60adc518c5882','wear','w',1790000000.0,1790003600.0,'{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3", "counters": {"remap_failed": 0}, "driver": "570.86.15"}');
INSERT INTO "spans" VALUES(6,'25c8d5b973a2483b','hold','h',1790000000.0,1790003600.0,'{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3", "pod": "vision/train", "podUID": "uid-9", "workload": "Job/train", "portion": 0.5}');
INSERT INTO "spans" VALUES(7,'c137350a0d123dd3','fault','f',1790003600.0,NULL,'{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3", "fault": "Xid", "xid": 79, "message": "Xid 79"}');
INSERT INTO "spans" VALUES(8,'268b09c29b1d6081','cordon','0000:18:00.0',1790003600.0,NULL,'{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3", "reason": "RMA"}');
INSERT INTO "spans" VALUES(9,'eb7d9a9da932bae4','gap','',1790003600.0,1790007200.0,'{"reason": "the agent was not running"}');
CREATE INDEX open_spans ON spans (kind) WHERE ended IS NULL;
COMMIT;
PRAGMA user_version = 1;
