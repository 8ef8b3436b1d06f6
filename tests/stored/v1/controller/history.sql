BEGIN TRANSACTION;
CREATE TABLE gpuyard_clusters (
	id TEXT NOT NULL, 
	name TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "gpuyard_clusters" VALUES('cluster-1','east');
CREATE TABLE gpuyard_exported (
	cluster TEXT NOT NULL, 
	node TEXT NOT NULL, 
	exporter TEXT NOT NULL, 
	at DOUBLE NOT NULL, 
	PRIMARY KEY (cluster, node, exporter)
);
INSERT INTO "gpuyard_exported" VALUES('cluster-1','node-0','log',1790007200.0);
CREATE TABLE gpuyard_outbox (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	cluster TEXT NOT NULL, 
	exporter TEXT NOT NULL, 
	queued DOUBLE NOT NULL, 
	records INTEGER NOT NULL, 
	batch JSON NOT NULL
);
INSERT INTO "gpuyard_outbox" VALUES(1,'cluster-1','log',1790007200.0,1,'{"cluster": "east", "node": "node-0", "machine": "i-0abc", "source": "gpuyard/agent", "serials": [["", "0012345678901"]], "time": 1790000000.0}');
CREATE TABLE gpuyard_sources (
	cluster TEXT NOT NULL, 
	node TEXT NOT NULL, 
	journal TEXT NOT NULL, 
	cursor BIGINT NOT NULL, 
	heard DOUBLE NOT NULL, 
	PRIMARY KEY (cluster, node)
);
INSERT INTO "gpuyard_sources" VALUES('cluster-1','node-0','cf7185280d1dbdf4',9,1790007200.0);
CREATE TABLE gpuyard_spans (
	id TEXT NOT NULL, 
	cluster TEXT NOT NULL, 
	node TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	started DOUBLE NOT NULL, 
	ended DOUBLE, 
	slot TEXT, 
	uuid TEXT, 
	serial TEXT, 
	chassis TEXT, 
	pod TEXT, 
	data JSON NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "gpuyard_spans" VALUES('6fd84d3614e790bdc01a6a8bdae23d19','cluster-1','node-0','placement',1790000000.0,NULL,'0000:18:00.0','gpu-11111111-2222-3333-4444-555555555555','0012345678901',NULL,NULL,'{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3"}');
INSERT INTO "gpuyard_spans" VALUES('7dba5182a9cc39f2e8a7e4e22d3d3997','cluster-1','node-0','census',1790000000.0,NULL,NULL,NULL,NULL,NULL,NULL,'{"machine": "i-0abc", "source": "gpuyard/agent", "serials": [["", "0012345678901"]]}');
INSERT INTO "gpuyard_spans" VALUES('466525c0bc1389d1590eb28bddd9f0a1','cluster-1','node-0','busy',1790000000.0,1790003600.0,NULL,NULL,NULL,NULL,NULL,'{"tallies": [["0000:18:00.0", "vision/train", 3600.0, 1800.0]]}');
INSERT INTO "gpuyard_spans" VALUES('51549b324dde140874e86cc89b497180','cluster-1','node-0','wear',1790000000.0,1790003600.0,'0000:18:00.0','gpu-11111111-2222-3333-4444-555555555555','0012345678901',NULL,NULL,'{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3", "driver": "570.86.15", "counters": {"remap_failed": 0}}');
INSERT INTO "gpuyard_spans" VALUES('8fbf2480b09addb269d2b0a7207a02d2','cluster-1','node-0','hold',1790000000.0,1790003600.0,'0000:18:00.0','gpu-11111111-2222-3333-4444-555555555555','0012345678901',NULL,'vision/train','{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3", "pod": "vision/train", "podUID": "uid-9", "workload": "Job/train", "portion": 0.5}');
INSERT INTO "gpuyard_spans" VALUES('323c7d2ddb0a98078d39d328ca1a848d','cluster-1','node-0','fault',1790003600.0,NULL,'0000:18:00.0','gpu-11111111-2222-3333-4444-555555555555','0012345678901',NULL,NULL,'{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3", "fault": "Xid", "xid": 79, "message": "Xid 79"}');
INSERT INTO "gpuyard_spans" VALUES('dec4f806b2a111c2cdbcb9b077f5e14a','cluster-1','node-0','cordon',1790003600.0,NULL,'0000:18:00.0','gpu-11111111-2222-3333-4444-555555555555','0012345678901',NULL,NULL,'{"slot": "0000:18:00.0", "uuid": "GPU-11111111-2222-3333-4444-555555555555", "serial": "0012345678901", "model": "NVIDIA H100 80GB HBM3", "reason": "RMA"}');
INSERT INTO "gpuyard_spans" VALUES('8ef2708eee2daa889601a36f43241f86','cluster-1','node-0','gap',1790003600.0,1790007200.0,NULL,NULL,NULL,NULL,NULL,'{"reason": "the agent was not running"}');
CREATE TABLE gpuyard_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT gpuyard_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "gpuyard_version" VALUES('1');
CREATE INDEX gpuyard_spans_node ON gpuyard_spans (kind, node, started);
CREATE INDEX gpuyard_spans_uuid ON gpuyard_spans (kind, uuid, started);
CREATE INDEX gpuyard_spans_serial ON gpuyard_spans (kind, serial, started);
CREATE INDEX gpuyard_spans_chassis ON gpuyard_spans (kind, chassis, started);
CREATE INDEX gpuyard_spans_pod ON gpuyard_spans (kind, pod, started);
CREATE INDEX gpuyard_spans_ended ON gpuyard_spans (cluster, ended, node);
CREATE INDEX gpuyard_outbox_queue ON gpuyard_outbox (cluster, exporter, id, records);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('gpuyard_outbox',1);
COMMIT;
