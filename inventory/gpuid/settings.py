"""Reads and checks gpuid's environment variables."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import durationpy

from gpuyard.api.errors import GpuyardError
from gpuyard.api.export_settings import BUCKET_NAME, TABLE_NAME, SslMode
from gpuyard.domain import export_destinations
from gpuyard.kube.leader_election import LeaseTiming

_GO_DURATION = r"[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)"
_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)
_LOG_LEVELS = {"debug": "debug", "warn": "warning", "warning": "warning", "error": "error"}
_MAX_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class LeaderElectionSettings:
    namespace: str
    name: str
    pod_name: str
    timing: LeaseTiming


@dataclass(frozen=True)
class GpuidSettings:
    exporter: str
    destination: export_destinations.Destination
    cluster: str
    namespace: str
    selector: str
    container: str
    workers: int
    timeout: float
    resync: float
    qps: float
    burst: int
    port: int
    kubeconfig: str | None
    election: LeaderElectionSettings | None


def log_level(environment: Mapping[str, str]) -> str:
    return _LOG_LEVELS.get(environment.get("LOG_LEVEL", "").strip().lower(), "info")


def read(environment: Mapping[str, str]) -> GpuidSettings:
    env = _Variables(environment)
    exporter = env.choice("EXPORTER_TYPE", "stdout", ("stdout", "http", "postgres", "s3"))
    qps = env.rate("QPS", 50)
    settings = GpuidSettings(
        exporter=exporter,
        destination=_destination(env, exporter),
        cluster=env.text("CLUSTER_NAME"),
        namespace=env.text("NAMESPACE", "gpu-operator"),
        selector=env.text("LABEL_SELECTOR", "app=nvidia-device-plugin-daemonset"),
        container=env.text("CONTAINER", "nvidia-device-plugin"),
        workers=env.number("WORKERS", 16, 1, 100),
        timeout=env.seconds("TIMEOUT", 30),
        resync=env.seconds("RESYNC", 0, may_be_zero=True),
        qps=qps,
        burst=env.number("BURST", 100, 1, 2**31),
        port=env.number("SERVER_PORT", 8080, 1000, 65535),
        kubeconfig=env.optional("KUBECONFIG"),
        election=_election(env) if env.flag("LEADER_ELECTION") else None,
    )
    if settings.timeout > _MAX_TIMEOUT_SECONDS:
        raise GpuyardError("TIMEOUT may be 10m at most")
    if settings.burst < qps:
        raise GpuyardError(f"BURST ({settings.burst}) must be at least QPS ({qps:g})")
    return settings


def _election(env: "_Variables") -> LeaderElectionSettings:
    timing = LeaseTiming(
        env.seconds("LEASE_DURATION", 15),
        env.seconds("LEASE_RENEW_DEADLINE", 10),
        env.seconds("LEASE_RETRY_PERIOD", 2),
    )
    if not timing.duration > timing.renew_deadline > timing.retry_period:
        raise GpuyardError(
            "LEASE_DURATION must exceed LEASE_RENEW_DEADLINE, which must exceed LEASE_RETRY_PERIOD"
        )
    namespace = env.text("LEASE_NAMESPACE", env.optional("POD_NAMESPACE") or "gpuid")
    return LeaderElectionSettings(
        namespace, env.text("LEASE_NAME", "gpuid-leader"), env.text("POD_NAME"), timing
    )


def _destination(env: "_Variables", exporter: str) -> export_destinations.Destination:
    match exporter:
        case "http":
            return export_destinations.Http(
                env.matching("HTTP_ENDPOINT", None, "(?i)https?://.+", "an http:// or https:// URL"),
                env.seconds("HTTP_TIMEOUT", export_destinations.Http.timeout),
                env.optional("HTTP_AUTH_TOKEN"),
            )
        case "postgres":
            defaults = export_destinations.Postgres
            return export_destinations.Postgres(
                host=env.text("POSTGRES_HOST"),
                user=env.text("POSTGRES_USER"),
                password=env.password("POSTGRES_PASSWORD"),
                database=env.text("POSTGRES_DB"),
                port=env.number("POSTGRES_PORT", defaults.port, 1, 65535),
                ssl_mode=env.choice("POSTGRES_SSLMODE", defaults.ssl_mode, get_args(SslMode)),
                table=env.matching("POSTGRES_TABLE", defaults.table, TABLE_NAME, "a table's name"),
                auto_migrate=env.flag("POSTGRES_AUTO_MIGRATE"),
                authority=env.certificates("POSTGRES_CA_CERT"),
            )
        case "s3":
            return export_destinations.S3(
                env.matching("S3_BUCKET", None, BUCKET_NAME, "a bucket's name"),
                env.optional("S3_PREFIX") or "",
                env.text("S3_REGION", export_destinations.S3.region),
                env.text("S3_PARTITION_PATTERN", export_destinations.S3.partition_pattern),
            )
    return export_destinations.Stdout()


@dataclass(frozen=True)
class _Variables:
    """An empty variable counts as unset. No error quotes a value that may be a secret."""

    values: Mapping[str, str]

    def optional(self, name: str) -> str | None:
        return self.values.get(name, "").strip("\ufeff \t\r\n") or None

    def text(self, name: str, default: str | None = None) -> str:
        value = self.optional(name) if self.values.get(name) else default
        if not value:
            raise GpuyardError(f"{name} must be set, and not blank")
        return value

    def password(self, name: str) -> str:
        """Spaces around a password are part of it, so only a line ending is removed."""
        self.text(name)
        return self.values[name].rstrip("\r\n")

    def certificates(self, name: str) -> str | None:
        value = self.optional(name)
        if value and "-----BEGIN CERTIFICATE-----" not in value:
            raise GpuyardError(f"{name} must hold certificates in PEM, and not the name of a file")
        return value

    def matching(self, name: str, default: str | None, pattern: str, description: str) -> str:
        value = self.text(name, default)
        if not re.fullmatch(pattern, value):
            raise GpuyardError(f"{name} must be {description}")
        return value

    def choice(self, name: str, default: str, choices: Collection[str]) -> Any:
        value = self.text(name, default).lower()
        if value not in choices:
            raise GpuyardError(f"{name} is {value!r:.40}, and must be one of {', '.join(choices)}")
        return value

    def flag(self, name: str) -> bool:
        return _BOOLEANS[self.choice(name, "false", _BOOLEANS)]

    def number(self, name: str, default: int, least: int, most: int) -> int:
        description = f"a whole number from {least} to {most}"
        value = int(self.matching(name, str(default), r"\+?[0-9]{1,10}", description))
        if not least <= value <= most:
            raise GpuyardError(f"{name} must be {description}")
        return value

    def rate(self, name: str, default: int) -> float:
        return float(
            self.matching(name, str(default), r"(?=.*[1-9])[0-9]{0,10}\.?[0-9]{0,10}", "a number above 0")
        )

    def seconds(self, name: str, default: float, *, may_be_zero: bool = False) -> float:
        text = self.matching(
            name, f"{default:g}s", f"(?=.{{,40}}$){_GO_DURATION}", "a duration such as 30s or 1m30s"
        )
        try:
            value = float(durationpy.from_str(text).total_seconds())
        except (ValueError, OverflowError):
            raise GpuyardError(f"{name} is too long a duration") from None
        if value < 0 or not (value or may_be_zero):
            raise GpuyardError(f"{name} must be {'0 or more' if may_be_zero else 'more than 0'}")
        return value
