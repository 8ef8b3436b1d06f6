"""A ClusterPolicy's `inventory` section."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gpuyard.api import nvsentinel
from gpuyard.api.export_settings import BUCKET_NAME, TABLE_NAME, SslMode
from gpuyard.api.fields import (
    KeyReference,
    Model,
    NamespaceName,
    Reference,
    cel_rule,
    endpoint_rules,
    schema_extensions,
)
from gpuyard.domain import export_destinations

_Url = Annotated[str, Field(max_length=2048)]


class Http(Model):
    model_config = ConfigDict(json_schema_extra=schema_extensions(*endpoint_rules("token")))

    endpoint: _Url
    """Where each batch is posted."""
    timeout_seconds: int = Field(int(export_destinations.Http.timeout), ge=1, le=600)
    """For one request."""
    token: KeyReference | None = None
    """The Secret that holds a bearer token."""


class Postgres(Model):
    credentials: Reference
    """A Secret with `username` and `password`. It may also have `host`, and the server's `ca.crt`."""
    host: str | None = Field(None, max_length=253, pattern="^[A-Za-z0-9.:_-]+$")
    """If it is not in the Secret."""
    port: int = Field(export_destinations.Postgres.port, ge=1, le=65535)
    """The server's."""
    database: str = Field(min_length=1, max_length=63)
    """Its name."""
    ssl_mode: SslMode = export_destinations.Postgres.ssl_mode
    """As in libpq."""
    table: str = Field(export_destinations.Postgres.table, max_length=63, pattern=f"^{TABLE_NAME}$")
    """Its name, in any case."""
    auto_migrate: bool = False
    """Make the table and its indexes if they are absent."""


class S3(Model):
    model_config = ConfigDict(json_schema_extra=schema_extensions(*endpoint_rules("credentials")))

    bucket: str = Field(max_length=255, pattern=f"^{BUCKET_NAME}$")
    """It is not made for you."""
    prefix: str = Field("", max_length=512)
    """The start of each key."""
    region: str = Field(
        export_destinations.S3.region, max_length=63, pattern="^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"
    )
    """The bucket's."""
    partition_pattern: str = Field(export_destinations.S3.partition_pattern, max_length=256)
    """The middle of each key. `%Y`, `%m`, `%d` and `%H` are filled in."""
    endpoint: _Url | None = None
    """For a store other than Amazon's."""
    credentials: Reference | None = None
    """A Secret with `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Unset uses the pod's cloud identity."""


class Exporter(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            *(
                cel_rule(f"has(self.{kind}) == (self.type == '{kind}')", f"goes with the type {kind}", kind)
                for kind in ("http", "postgres", "s3")
            )
        )
    )

    name: NamespaceName
    """Its backlog is kept under this name."""
    type: Literal["stdout", "http", "postgres", "s3"]
    """Each but `stdout` needs the section of that name."""
    http: Http | None = None
    """An HTTP endpoint."""
    postgres: Postgres | None = None
    """A PostgreSQL table."""
    s3: S3 | None = None
    """An S3 bucket."""


class PodAnnotation(Model):
    enabled: bool = True
    """Keep `dgxc.nvidia.com/devices` on the pods that have GPUs."""
    max_consecutive_failures: int = Field(10, ge=1, le=100_000)
    """For how many half-minutes in a row that may fail."""


class MetadataFile(Model):
    enabled: bool = False
    """Write `gpu_metadata.json` on each node that has NVIDIA's GPUs."""
    path: str = Field(
        nvsentinel.METADATA_PATH, max_length=512, pattern="^(/[A-Za-z0-9_-][A-Za-z0-9_.-]*){2,}$"
    )
    """On the node."""


class Inventory(Model):
    cluster_name: str | None = Field(None, max_length=253, pattern="^[^\\x00-\\x20][^\\x00-\\x1f]*$")
    """In records and in the history. Unset means the UID of the namespace kube-system."""
    node_labels: bool = True
    """Label each node with its GPUs."""
    rescan_interval_seconds: int = Field(5, ge=1, le=3600)
    """How often an agent looks at its GPUs when the kernel has told it of no change."""
    pod_annotation: PodAnnotation = PodAnnotation()
    """For NVSentinel and the like."""
    metadata_file: MetadataFile = MetadataFile()
    """The same."""
    retention_days: int = Field(400, ge=1, le=36500)
    """How long the history keeps what has ended."""
    exporters: list[Exporter] = Field([], max_length=8, json_schema_extra=schema_extensions(keys=("name",)))
    """Where records go."""
    repeat_hours: int = Field(12, ge=0, le=8760)
    """After how long a node that has not changed is exported again. 0 is never."""
    max_backlog: int = Field(1_000_000, ge=1, le=10_000_000)
    """How many records may wait for one exporter. Beyond that the oldest are dropped, and counted."""
