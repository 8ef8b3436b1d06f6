"""Flags that several commands share. Every flag has an environment variable."""

import math
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def option(flag: str, help: str, *short: str, also: str | None = None, **settings: Any) -> Any:
    variable = "GPUYARD_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, *short, help=help, envvar=[variable, also] if also else variable, **settings)


def seconds_option(flag: str, help: str) -> Any:
    return option(flag, help, metavar="SECONDS", callback=_positive)


def parse_node_name(value: str) -> str:
    # The kubelet lower-cases its host name too.
    name, label = value.strip().lower(), r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
    if len(name) > 253 or not re.fullmatch(rf"{label}(\.{label})*", name):
        raise typer.BadParameter(f"{value!r} is not a node's name")
    return name


def _positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value > 0):
        raise typer.BadParameter("it must be more than 0")
    return value


HostRoot = Annotated[
    Path, option("--host-root", "The host's root folder, or a simulated host.", metavar="DIR")
]
DriverRoot = Annotated[
    str | None,
    option("--driver-root", "Where on the host NVIDIA's driver is, if not in a usual place.", metavar="DIR"),
]
DriverTimeout = Annotated[
    float, seconds_option("--driver-timeout", "How long a call into a GPU driver may take.")
]
Capture = Annotated[
    Path | None,
    option("--nvidia-smi-xml", "The output of `nvidia-smi -q -x` from a real node.", metavar="FILE"),
]
KubeletRoot = Annotated[
    Path,
    option("--kubelet-root", "The kubelet's --root-dir, at the same path as on the host.", metavar="DIR"),
]
DevicePluginDir = Annotated[
    Path | None,
    option(
        "--device-plugin-dir",
        "The kubelet's folder for device plugins, if it is neither the usual one nor under its root.",
        metavar="DIR",
    ),
]
CdiDir = Annotated[
    Path, option("--cdi-dir", "A folder from which the runtime reads CDI specs.", metavar="DIR")
]
Kubeconfig = Annotated[
    str | None, option("--kubeconfig", "Not needed in a pod.", also="KUBECONFIG", metavar="FILE")
]
MetricsPort = Annotated[
    int, option("--metrics-port", "For the probes and metrics; 0 takes a free one.", min=0, max=65535)
]
MetricsAddress = Annotated[
    str | None, option("--metrics-address", "The address to listen on, if not all.", metavar="IP")
]
ApiTimeout = Annotated[float, seconds_option("--api-timeout", "How long a call to the API server may take.")]
StallTimeout = Annotated[
    float, seconds_option("--stall-timeout", "How long work may stall before /healthz fails.")
]
LogLevel = Annotated[Level, option("--log-level", "What to log.", case_sensitive=False)]
