"""What each sink writes, to a real server."""

import json
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection

import pytest
import trustme

from e2e.suites.scenario import Scenario
from gpuyard.api.errors import GpuyardError
from gpuyard.domain import export_destinations
from gpuyard.inventory.gpuid import settings
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.serial_records import SerialBatch
from gpuyard.inventory.sinks.sink import open_sink
from tests.support.http_servers import Responder

# 2026-06-07T10:30:45.250Z
BATCH = SerialBatch(
    "east", "gpu-1", "i-0abc", "gpu/reader", [("N/A", "2"), ("", "1"), ("", "1"), ("c", "")], 1780828245.25
)
RECORDS = [
    {
        "cluster": "east",
        "node": "gpu-1",
        "machine": "i-0abc",
        "source": "gpu/reader",
        "chassis": "unknown",
        "gpu": serial,
        "time": "2026-06-07T10:30:45Z",
    }
    for serial in "12"
]


def send(destination, *batches):
    sink = open_sink(destination)
    try:
        sink.send(batches)
    finally:
        sink.close()


def test_stdout_has_one_line_for_each_record_with_no_key_twice(capsys):
    send(export_destinations.Stdout(), BATCH)
    out, err = capsys.readouterr()
    lines = [json.loads(line, object_pairs_hook=list) for line in out.splitlines()]
    head = {"level": "INFO", "msg": "gpu serial number reading", "service": "gpuid", "worker_id": 0}
    assert [sorted(line) for line in lines] == [sorted((head | r).items()) for r in RECORDS]
    assert err == ""


class TestHttpSink(Scenario):
    def failure(self, to):
        with pytest.raises(GpuyardError) as caught:
            send(to, BATCH)
        assert "hunter" not in str(caught.value)
        return str(caught.value)

    def test_it_posts_an_array_with_gpuids_headers(self, receiver):
        self.destination = export_destinations.Http(f"{receiver.url}?key=hunter2", 0.5, "hunter3\n")
        send(self.destination, BATCH)
        (post,) = receiver.posts
        assert post.records == RECORDS
        assert list(post.records[0]) == list(RECORDS[0])
        assert {
            "Content-Type": "application/json",
            "User-Agent": "gpuid-http-exporter/1.0",
            "X-Records-Count": "2",
            "Authorization": "Bearer hunter3",
        }.items() <= post.headers.items()
        assert post.headers["X-Timestamp"].endswith("Z")

    def test_its_errors_show_no_secret(self, receiver):
        assert "cannot go in a header" in self.failure(
            replace(self.destination, token="hunter3\r\nX-Admin: 1")
        )
        receiver.status = 302
        assert "answered 302" in self.failure(self.destination)
        receiver.answering.clear()
        assert "did not answer within 0.5 s" in self.failure(self.destination)


def connection(postgres, **fields):
    usual = export_destinations.Postgres(
        "127.0.0.1", "admin", postgres.PASSWORD, postgres.database, postgres.port, "disable"
    )
    return replace(usual, **fields)


class TestPostgresSink(Scenario):
    def ask(self, statement):
        return self.postgres.query(self.postgres.database, statement)

    def test_it_creates_gpuids_table(self, postgres):
        self.postgres = postgres
        send(connection(postgres, table="Serials", auto_migrate=True))
        fields = "column_name, udt_name, character_maximum_length, is_nullable"
        columns = f"SELECT {fields} FROM information_schema.columns"
        assert self.ask(f"{columns} WHERE table_name = 'serials' ORDER BY ordinal_position") == [
            ("id", "int8", None, "NO"),
            *((name, "varchar", 255, "NO") for name in list(RECORDS[0])[:-1]),
            *((name, "timestamptz", None, "NO") for name in ("read_time", "created_at")),
        ]
        assert {
            name for (name,) in self.ask("SELECT indexname FROM pg_indexes WHERE indexname LIKE 'idx%'")
        } == {f"idx_serials_{column}" for column in ("cluster", "node", "read_time", "created_at")}

    def test_a_role_that_may_only_insert_makes_no_duplicate(self, postgres):
        self.ask(f"CREATE ROLE {postgres.database} LOGIN PASSWORD 'a b''c'")
        for right in ("INSERT ON serials", "USAGE ON serials_id_seq"):
            self.ask(f"GRANT {right} TO {postgres.database}")
        self.inserter = connection(postgres, table="serials", user=postgres.database, password="a b'c")
        odd = replace(BATCH, source="x" * 300, serials=[("'); DROP TABLE serials; --", "3\0")])
        send(self.inserter, BATCH)
        send(self.inserter, BATCH, odd, BATCH)
        assert self.ask(
            "SELECT gpu, chassis, extract(epoch FROM read_time)::int FROM serials ORDER BY id"
        ) == [
            *((serial, "unknown", 1780828245) for serial in "12"),
            ("3", "'); DROP TABLE serials; --", 1780828245),
        ]

    def test_a_failed_connection_says_why(self):
        with pytest.raises(GpuyardError, match="password authentication failed"):
            open_sink(replace(self.inserter, password="wrong"))
        with pytest.raises(GpuyardError, match="does not support SSL"):
            open_sink(replace(self.inserter, ssl_mode=export_destinations.Postgres.ssl_mode))


def test_postgres_is_verified_against_the_given_authority_or_else_the_systems(
    postgres, monkeypatch, tmp_path
):
    def collector(**variables):
        given = {"HOST": "127.0.0.1", "PORT": str(postgres.port), "USER": "admin", "DB": postgres.database}
        given |= {"PASSWORD": postgres.PASSWORD, "SSLMODE": "verify-full"} | variables
        others = {"CLUSTER_NAME": "east", "EXPORTER_TYPE": "postgres"}
        return settings.read(
            others | {f"POSTGRES_{name}": value for name, value in given.items()}
        ).destination

    def open_history(query):
        with (
            closing(Database(f"{postgres.url(postgres.database)}?{query}")) as database,
            database.transaction(),
        ):
            pass

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(system := tmp_path / "system.pem"))
    trustme.CA().cert_pem.write_to_path(system)
    authority = trustme.CA()
    file = postgres.folder / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    file.chmod(0o600)
    postgres.stop()
    postgres.start("--ssl=on", f"--ssl_cert_file={file}", f"--ssl_key_file={file}")
    try:
        verified = connection(postgres, ssl_mode="verify-full", auto_migrate=True)
        send(replace(verified, authority=authority.cert_pem.bytes().decode()), BATCH)
        assert postgres.query(postgres.database, "SELECT count(*) FROM gpu") == [(2,)]
        with pytest.raises(GpuyardError, match="certificate verify failed"):
            open_sink(replace(verified, authority=trustme.CA().cert_pem.bytes().decode()))
        from_windows = "\ufeff" + authority.cert_pem.bytes().decode().replace("\n", "\r\n")
        send(collector(CA_CERT=from_windows), BATCH)
        with pytest.raises(GpuyardError, match="certificate verify failed"):
            open_sink(collector())
        with pytest.raises(GpuyardError, match="certificate verify failed"):
            open_history("sslmode=verify-full")

        authority.cert_pem.write_to_path(system)
        send(collector(), BATCH)
        open_history("sslmode=verify-full")
        open_history("sslrootcert=system")
        # A public CA signs for anyone, so it proves nothing where the name is not checked.
        with pytest.raises(GpuyardError, match="root certificate file"):
            open_sink(collector(SSLMODE="verify-ca"))
        (tmp_path / ".postgresql").mkdir()
        trustme.CA().cert_pem.write_to_path(tmp_path / ".postgresql/root.crt")
        with pytest.raises(GpuyardError, match="certificate verify failed"):
            open_sink(collector())
    finally:
        postgres.stop()


class TestS3Sink(Scenario):
    def test_it_writes_gpuids_objects_once_each(self, s3):
        self.destination = export_destinations.S3(
            s3.bucket, "gpus/", endpoint=s3.endpoint, keys=(*s3.ADMIN, None)
        )
        other = replace(BATCH, node="gpu-2", serials=[('=HYPERLINK("x")', "a,b")])
        send(self.destination, BATCH, other, other, BATCH)
        self.stem = "gpus/year=2026/month=06/day=07/hour=10/20260607-103045"
        self.objects = {
            f"{self.stem}.250.csv": "".join(",".join(record.values()) + "\n" for record in RECORDS),
            f"{self.stem}.251.csv": (
                'east,gpu-2,i-0abc,gpu/reader,"\'=HYPERLINK(""x"")","a,b",2026-06-07T10:30:45Z\n'
            ),
        }
        assert s3.objects(s3.bucket) == self.objects
        head = s3.client.head_object(Bucket=s3.bucket, Key=f"{self.stem}.250.csv")
        assert head["ContentType"] == "text/csv"
        assert {key.lower(): value for key, value in head["Metadata"].items()} == (
            {
                "source": "gpuid",
                "record_count": "2",
                "timestamp": "2026-06-07T10:30:45Z",
                "format": "csv",
                "columns": "cluster,node,machine,source,chassis,gpu,time",
            }
        )

    def test_a_key_that_may_only_write_overwrites_nothing(self, s3):
        send(replace(self.destination, keys=(*s3.WRITER, None)), replace(BATCH, node="gpu-3"))
        after = s3.objects(s3.bucket)
        assert after.pop(f"{self.stem}.252.csv").split(",")[1] == "gpu-3"
        assert after == self.objects

    def test_the_partition_pattern_is_applied(self, s3):
        send(replace(self.destination, prefix="", partition_pattern="%Y%%%M/%d"), BATCH)
        assert "2026%%%M/07/20260607-103045.250.csv" in s3.objects(s3.bucket)

    def test_a_wrong_key_is_reported(self, s3):
        with pytest.raises(GpuyardError, match=f"the bucket {s3.bucket} answered SignatureDoesNotMatch$"):
            send(replace(self.destination, keys=(s3.ADMIN[0], "wrong", None)), BATCH)


def test_a_bucket_with_object_lock_takes_a_batch(s3):
    """SeaweedFS checks a digest that it is sent, but only Amazon insists on one. The front does that."""

    def as_amazon(method, path, headers, body):
        has_digest = any(name.lower().startswith(("content-md5", "x-amz-checksum-")) for name in headers)
        if method == "PUT" and not has_digest:
            return 400, {}, b"<Error><Code>InvalidRequest</Code></Error>"
        with closing(HTTPConnection(s3.endpoint.removeprefix("http://"))) as upstream:
            upstream.request(method, path, body[:-1] + b"!" if damaging and body else body, dict(headers))
            answer = upstream.getresponse()
            return answer.status, {}, answer.read()

    with Responder(as_amazon) as front:
        endpoint = f"http://127.0.0.1:{front.server_port}"
        damaging = True
        destination = export_destinations.S3(s3.bucket, endpoint=endpoint, keys=(*s3.ADMIN, None))
        with pytest.raises(GpuyardError, match=r"Digest|Mismatch"):
            send(destination, BATCH)
        damaging = False
        send(destination, BATCH)
    assert [text.count("\n") for text in s3.objects(s3.bucket).values()] == [2]
