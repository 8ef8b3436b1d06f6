"""The settings of each kind of export destination, with their secrets filled in."""

from dataclasses import dataclass, field

from gpuyard.api import export_settings


@dataclass(frozen=True)
class Stdout:
    pass


@dataclass(frozen=True)
class Http:
    endpoint: str = field(repr=False)
    timeout: float = export_settings.DEFAULT_HTTP_TIMEOUT_SECONDS
    token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Postgres:
    host: str
    user: str
    password: str = field(repr=False)
    database: str
    port: int = export_settings.DEFAULT_POSTGRES_PORT
    ssl_mode: export_settings.SslMode = export_settings.DEFAULT_SSL_MODE
    table: str = export_settings.DEFAULT_TABLE
    auto_migrate: bool = False
    authority: str | None = None
    """The server's certificate authority, in PEM."""


@dataclass(frozen=True)
class S3:
    bucket: str
    prefix: str = ""
    region: str = export_settings.DEFAULT_S3_REGION
    partition_pattern: str = export_settings.DEFAULT_S3_PARTITION_PATTERN
    endpoint: str | None = None
    keys: tuple[str, str, str | None] | None = field(default=None, repr=False)
    """The access key, the secret key and the session token. With None, the AWS SDK looks for credentials."""


Destination = Stdout | Http | Postgres | S3
