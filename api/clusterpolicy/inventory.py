"""A ClusterPolicy's `inventory` section."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gpuyard.api import export_settings, nvsentinel
from gpuyard.api.clusterpolicy.for_agent import ForAgent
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

_Url = Annotated[str, Field(max_length=2048)]


class Http(Model):
    model_config = ConfigDict(json_schema_extra=schema_extensions(*endpoint_rules("token")))

    endpoint: _Url
    """The URL to which each batch of records is posted."""
    timeout_seconds: int = Field(export_settings.DEFAULT_HTTP_TIMEOUT_SECONDS, ge=1, le=600)
    """How long one request may take."""
    token: KeyReference | None = None
    """The key of a Secret that holds a bearer token for the endpoint."""


class Postgres(Model):
    credentials: Reference
    """A Secret with the keys `username` and `password`. It may also have `host`, and the server's CA
    certificate as `ca.crt`.
    """
    host: str | None = Field(None, max_length=253, pattern="^[A-Za-z0-9.:_-]+$")
    """The host name of the PostgreSQL server, if the Secret does not have the key `host`."""
    port: int = Field(export_settings.DEFAULT_POSTGRES_PORT, ge=1, le=65535)
    """The port of the PostgreSQL server."""
    database: str = Field(min_length=1, max_length=63)
    """The name of the database."""
    ssl_mode: SslMode = export_settings.DEFAULT_SSL_MODE
    """Whether the connection uses TLS and verifies the server. The values are those of libpq's `sslmode`."""
    table: str = Field(export_settings.DEFAULT_TABLE, max_length=63, pattern=f"^{TABLE_NAME}$")
    """The name of the table that receives the records. It is not case-sensitive."""
    auto_migrate: bool = False
    """Create the table and its indexes if they do not exist."""


class S3(Model):
    model_config = ConfigDict(json_schema_extra=schema_extensions(*endpoint_rules("credentials")))

    bucket: str = Field(max_length=255, pattern=f"^{BUCKET_NAME}$")
    """The name of the bucket, which must already exist."""
    prefix: str = Field("", max_length=512)
    """The text with which each object's key starts."""
    region: str = Field(
        export_settings.DEFAULT_S3_REGION, max_length=63, pattern="^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"
    )
    """The region of the bucket."""
    partition_pattern: str = Field(export_settings.DEFAULT_S3_PARTITION_PATTERN, max_length=256)
    """The part of each object's key that follows the prefix. `%Y`, `%m`, `%d` and `%H` are replaced by the
    year, month, day and hour.
    """
    endpoint: _Url | None = None
    """The URL of an S3-compatible store. Leave it unset for Amazon S3."""
    credentials: Reference | None = None
    """A Secret with the keys `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. If this is unset, the cloud
    identity of the controller's pod is used.
    """


class Exporter(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            *(
                cel_rule(
                    f"has(self.{kind}) == (self.type == '{kind}')",
                    f"must be set if, and only if, type is {kind}",
                    kind,
                )
                for kind in ("http", "postgres", "s3")
            )
        )
    )

    name: NamespaceName
    """The name of the exporter. Its backlog of undelivered records is kept under this name."""
    type: Literal["stdout", "http", "postgres", "s3"]
    """The kind of destination. Every type except `stdout` needs the section of the same name."""
    http: Http | None = None
    """The HTTP endpoint that receives the records, for the type `http`."""
    postgres: Postgres | None = None
    """The PostgreSQL table that receives the records, for the type `postgres`."""
    s3: S3 | None = None
    """The S3 bucket that receives the records, for the type `s3`."""


class PodAnnotation(Model):
    enabled: Annotated[bool, ForAgent("pod_annotation")] = True
    """Keep the annotation `dgxc.nvidia.com/devices`, which lists a pod's GPUs, on every pod that has GPUs."""
    max_consecutive_failures: Annotated[int, ForAgent("max_annotation_failures")] = Field(
        10, ge=1, le=100_000
    )
    """The number of consecutive 30-second periods in which annotating pods may fail before the agent counts
    as failed.
    """


class MetadataFile(Model):
    enabled: bool = False
    """Write the file `gpu_metadata.json` on each node that has NVIDIA GPUs."""
    path: str = Field(
        nvsentinel.METADATA_PATH, max_length=512, pattern="^(/[A-Za-z0-9_-][A-Za-z0-9_.-]*){2,}$"
    )
    """The path of the metadata file on the node."""


class Inventory(Model):
    cluster_name: str | None = Field(None, max_length=253, pattern="^[^\\x00-\\x20][^\\x00-\\x1f]*$")
    """The name of this cluster in exported records and in the history. If this is unset, the UID of the
    namespace kube-system is used.
    """
    node_labels: bool = True
    """Label each node with the number and the models of its GPUs."""
    rescan_interval_seconds: Annotated[int, ForAgent()] = Field(5, ge=1, le=3600)
    """How often the agent rescans its GPUs when the kernel has reported no change."""
    pod_annotation: PodAnnotation = PodAnnotation()
    """The pod annotation from which tools such as NVIDIA's NVSentinel learn which GPUs a pod has."""
    metadata_file: MetadataFile = MetadataFile()
    """The file on each node from which tools such as NVIDIA's NVSentinel learn about the node's GPUs."""
    retention_days: int = Field(400, ge=1, le=36500)
    """The number of days for which the history keeps a record after it has ended."""
    exporters: list[Exporter] = Field([], max_length=8, json_schema_extra=schema_extensions(keys=("name",)))
    """The destinations to which records of the GPUs' serial numbers are exported."""
    repeat_hours: int = Field(12, ge=0, le=8760)
    """The number of hours after which a node is exported again although nothing has changed. 0 means never.
    """
    max_backlog: int = Field(1_000_000, ge=1, le=10_000_000)
    """The number of records that may wait for one exporter. Beyond that, the oldest records are dropped and
    counted.
    """
