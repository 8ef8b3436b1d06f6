"""An exporter's settings, with its Secret read."""

import base64
from dataclasses import dataclass

from gpuyard.api.clusterpolicy.inventory import Exporter
from gpuyard.api.errors import GpuyardError
from gpuyard.domain import export_destinations
from gpuyard.domain.text import decode
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import SECRET


@dataclass(frozen=True, repr=False)
class _Secret:
    name: str
    data: dict[str, str]

    def get(self, key: str) -> str | None:
        """As `kubectl create secret --from-file` makes it, it may have a byte order mark and a line's end."""
        return decode(base64.b64decode(self.data.get(key) or "")).rstrip("\r\n") or None

    def __getitem__(self, key: str) -> str:
        if not (value := self.get(key)):
            raise GpuyardError(f"the Secret {self.name} has no {key}")
        return value


async def resolve_destination(
    client: Client, namespace: str, exporter: Exporter
) -> export_destinations.Destination:
    async def secret(name: str) -> _Secret:
        if not (found := await client.get_or_none(SECRET.path(namespace, name))):
            raise GpuyardError(f"there is no Secret {namespace}/{name}")
        return _Secret(f"{namespace}/{name}", found.get("data") or {})

    if http := exporter.http:
        token = (await secret(http.token.name))[http.token.key] if http.token else None
        return export_destinations.Http(http.endpoint, http.timeout_seconds, token)
    if postgres := exporter.postgres:
        given = await secret(postgres.credentials.name)
        return export_destinations.Postgres(
            host=postgres.host or given["host"],
            user=given["username"],
            password=given["password"],
            database=postgres.database,
            port=postgres.port,
            ssl_mode=postgres.ssl_mode,
            table=postgres.table,
            auto_migrate=postgres.auto_migrate,
            authority=given.get("ca.crt"),
        )
    if s3 := exporter.s3:
        keys = None
        if s3.credentials:
            own = await secret(s3.credentials.name)
            keys = own["AWS_ACCESS_KEY_ID"], own["AWS_SECRET_ACCESS_KEY"], own.get("AWS_SESSION_TOKEN")
        return export_destinations.S3(
            s3.bucket, s3.prefix, s3.region, s3.partition_pattern, s3.endpoint, keys
        )
    return export_destinations.Stdout()
