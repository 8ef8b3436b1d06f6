"""The settings of each kind of exporter, with their secrets filled in. The defaults are gpuid's."""

from dataclasses import dataclass, field

from gpuyard.api.export_settings import SslMode


@dataclass(frozen=True)
class Stdout:
    pass


@dataclass(frozen=True)
class Http:
    endpoint: str = field(repr=False)
    timeout: float = 30
    token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Postgres:
    host: str
    user: str
    password: str = field(repr=False)
    database: str
    port: int = 5432
    ssl_mode: SslMode = "require"
    table: str = "gpu"
    auto_migrate: bool = False
    authority: str | None = None
    """In PEM."""


@dataclass(frozen=True)
class S3:
    bucket: str
    prefix: str = ""
    region: str = "us-east-1"
    partition_pattern: str = "year=%Y/month=%m/day=%d/hour=%H"
    endpoint: str | None = None
    keys: tuple[str, str, str | None] | None = field(default=None, repr=False)
    """Access key, secret key and session token. None leaves it to the SDK to find some."""


Destination = Stdout | Http | Postgres | S3
