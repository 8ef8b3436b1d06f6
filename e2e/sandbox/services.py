"""Runs real PostgreSQL, S3 and Prometheus servers. Call them from inside their space's network."""

import json
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import boto3
import httpx
import psycopg
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from e2e.sandbox.processes import Process, ProcessSpace, free_ports
from e2e.sandbox.programs import PROJECT
from e2e.sandbox.waiting import until

RULES = PROJECT / "deploy/prometheus/rules.yaml"


class Postgres:
    PASSWORD = "admin-password"

    def __init__(self, space: ProcessSpace) -> None:
        self._space = space
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-", dir=space.folder))
        (self.port,) = free_ports(1)
        # PostgreSQL refuses to run as root. In this user namespace root has another UID, and keeps its files.
        self._user = () if os.geteuid() else ("unshare", "--map-user=65534", "--map-group=65534")
        password = self.folder / "password"
        password.write_text(self.PASSWORD)
        flags = (
            "--username=admin",
            f"--pwfile={password}",
            "--auth=scram-sha-256",
            "--no-sync",
            "--encoding=UTF8",
        )
        space.run(*self._user, "initdb", *flags, "--locale=C", self.folder / "data")
        self.start()

    def start(self, *settings: str) -> None:
        flags = (
            "-D",
            str(self.folder / "data"),
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
            *settings,
        )
        self.process: Process = self._space.start(self.folder.name, *self._user, "postgres", *flags)
        until("PostgreSQL", self._answers)

    def stop(self) -> None:
        """Stop as in a crash: connections are cut, and the next start recovers from the log."""
        self.process.stop(signal.SIGQUIT)

    def url(self, database: str) -> str:
        return f"postgresql://admin:{self.PASSWORD}@127.0.0.1:{self.port}/{database}"

    def query(self, database: str, statement: str) -> list[tuple[Any, ...]]:
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []

    def _answers(self) -> bool:
        try:
            return bool(self.query("postgres", "SELECT 1"))
        except psycopg.OperationalError:
            return False


class SeaweedFS:
    """An S3 server."""

    ADMIN = ("admin-key", "admin-secret")
    WRITER = ("writer-key", "writer-secret")
    """These keys may write objects, and may not read them."""

    def __init__(self, space: ProcessSpace) -> None:
        self._space = space
        self._folder = Path(tempfile.mkdtemp(prefix="seaweed-", dir=space.folder))
        names = [
            f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")
        ]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
            for (key, secret), actions in ((self.ADMIN, ["Admin"]), (self.WRITER, ["Write"]))
        ]
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))
        config = Config(retries={"total_max_attempts": 1}, proxies={}, read_timeout=10)
        session = boto3.Session(*self.ADMIN, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=self.endpoint, config=config)
        self.start()

    def start(self) -> None:
        flags = (
            *(f"-{name}={port}" for name, port in self._ports.items()),
            *(
                f"-dir={self._folder}",
                f"-s3.config={self._folder}/s3.json",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
            ),
            *(
                "-master.telemetry=false",
                "-master.volumeSizeLimitMB=16",
                "-volume.max=200",
                "-s3.port.iceberg=0",
            ),
            *("-volume.minFreeSpace=0", "-volume.preStopSeconds=0", "-master.electionTimeout=100ms"),
            *(f"-{part}.localSocket={self._folder}/{part}.sock" for part in ("filer", "s3")),
        )
        self.process: Process = self._space.start(self._folder.name, "weed", "server", "-s3", *flags)
        until("SeaweedFS", self._answers)

    def stop(self) -> None:
        self.process.stop(signal.SIGKILL)

    def objects(self, bucket: str) -> dict[str, str]:
        try:
            keys = [item["Key"] for item in self.client.list_objects_v2(Bucket=bucket).get("Contents", ())]
            return {
                key: self.client.get_object(Bucket=bucket, Key=key)["Body"].read().decode() for key in keys
            }
        except (BotoCoreError, ClientError) as error:
            raise OSError(str(error)) from None

    def _answers(self) -> bool:
        try:
            return bool(self.client.list_buckets())
        except (BotoCoreError, ClientError):
            return False


class Prometheus:
    """A Prometheus that scrapes its targets every second, and has gpuyard's alerting rules loaded."""

    def __init__(
        self, space: ProcessSpace, jobs: Mapping[str, Sequence[str]], tokens: Mapping[str, str] | None = None
    ) -> None:
        """`tokens` has the bearer token of each job that sends one."""
        folder = Path(tempfile.mkdtemp(prefix="prometheus-", dir=space.folder))
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [
                {"job_name": job, "honor_labels": True, "static_configs": [{"targets": targets}]}
                | ({"authorization": {"credentials": tokens[job]}} if tokens and job in tokens else {})
                for job, targets in jobs.items()
            ],
        }
        (folder / "config.json").write_text(json.dumps(config))
        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        flags = (f"--config.file={folder}/config.json", f"--storage.tsdb.path={folder}/data")
        self.process = space.start(folder.name, "prometheus", *flags, f"--web.listen-address={self._address}")

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        try:
            url = f"http://{self._address}/api/v1/query"
            answer = httpx.get(url, params={"query": expression}, trust_env=False, verify=False)
        except httpx.TransportError as error:
            raise OSError(str(error)) from None
        if not answer.is_success:
            raise OSError(answer.text)
        return [(found["metric"], float(found["value"][1])) for found in answer.json()["data"]["result"]]
