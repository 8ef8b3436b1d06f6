"""Turns an exporter of the policy into a destination, by reading the Secret that it names."""

import base64
from dataclasses import dataclass

from gpuyard.api.clusterpolicy.inventory import Exporter
from gpuyard.api.errors import GpuyardError
from gpuyard.domain import export_destinations
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import SECRET


@dataclass(frozen=True, repr=False)
class _Secret:
    name: str
    data: dict[str, str]

    def get(self, key: str) -> str | None:
        """A value that was made from a file may have a byte order mark and a final newline."""
        text = base64.b64decode(self.data.get(key) or "").decode("utf-8-sig", errors="replace")
        return text.rstrip("\r\n") or None

    def require(self, key: str) -> str:
        value = self.get(key)
        if not value:
            raise GpuyardError(f"the Secret {self.name} has no {key}")
        return value


async def resolve_destination(
    client: Client, namespace: str, exporter: Exporter
) -> export_destinations.Destination:
    async def read_secret(name: str) -> _Secret:
        secret = await client.get_or_none(SECRET.path(namespace, name))
        if not secret:
            raise GpuyardError(f"there is no Secret {namespace}/{name}")
        return _Secret(f"{namespace}/{name}", secret.get("data") or {})

    if exporter.http:
        http = exporter.http
        token = (await read_secret(http.token.name)).require(http.token.key) if http.token else None
        return export_destinations.Http(http.endpoint, http.timeout_seconds, token)
    if exporter.postgres:
        postgres = exporter.postgres
        secret = await read_secret(postgres.credentials.name)
        return export_destinations.Postgres(
            host=postgres.host or secret.require("host"),
            user=secret.require("username"),
            password=secret.require("password"),
            database=postgres.database,
            port=postgres.port,
            ssl_mode=postgres.ssl_mode,
            table=postgres.table,
            auto_migrate=postgres.auto_migrate,
            authority=secret.get("ca.crt"),
        )
    if exporter.s3:
        s3 = exporter.s3
        keys = None
        if s3.credentials:
            secret = await read_secret(s3.credentials.name)
            keys = (
                secret.require("AWS_ACCESS_KEY_ID"),
                secret.require("AWS_SECRET_ACCESS_KEY"),
                secret.get("AWS_SESSION_TOKEN"),
            )
        return export_destinations.S3(
            s3.bucket, s3.prefix, s3.region, s3.partition_pattern, s3.endpoint, keys
        )
    return export_destinations.Stdout()
