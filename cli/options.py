"""The flags that several commands share, and the functions that declare and parse flags."""

import math
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

_DNS_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_MAX_NODE_NAME_LENGTH = 253


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def option(flag: str, help: str, *short: str, also: str | None = None, **settings: Any) -> Any:
    """Declare a flag that the variable GPUYARD_<FLAG> can set too. `also` names a second variable."""
    variable = "GPUYARD_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, *short, help=help, envvar=[variable, also] if also else variable, **settings)


def seconds_option(flag: str, help: str, **settings: Any) -> Any:
    """Declare a flag that takes a positive number of seconds."""
    return option(flag, help, metavar="SECONDS", callback=_check_positive, **settings)


def parse_node_name(value: str) -> str:
    name = value.strip().lower()  # The kubelet lower-cases its host name too.
    if len(name) > _MAX_NODE_NAME_LENGTH or not re.fullmatch(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", name):
        raise typer.BadParameter(f"{value!r} is not a node's name")
    return name


def parse_pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the values of a flag that is repeated as NAME=VALUE."""
    pairs = {}
    for item in items or ():
        name, separator, value = item.partition("=")
        if not separator:
            raise typer.BadParameter(f"{item!r:.40} is not of the form NAME=VALUE", param_hint=flag)
        pairs[name] = value
    return pairs


def _check_positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value > 0):
        raise typer.BadParameter("the number of seconds must be more than 0")
    return value


HostRoot = Annotated[
    Path,
    option("--host-root", "Use this folder as the host's root. It may be a simulated host.", metavar="DIR"),
]
DriverRoot = Annotated[
    str | None,
    option(
        "--driver-root",
        "Look for NVIDIA's driver in this folder of the host, and not in the usual places.",
        metavar="DIR",
    ),
]
DriverTimeout = Annotated[
    float, seconds_option("--driver-timeout", "Give up on a call into a GPU driver after this long.")
]
Capture = Annotated[
    Path | None,
    option(
        "--nvidia-smi-xml",
        "Take the GPUs from this file, which has the output of `nvidia-smi -q -x` on a real node.",
        metavar="FILE",
    ),
]
KubeletRoot = Annotated[
    Path,
    option(
        "--kubelet-root",
        "Give the kubelet's --root-dir. It must be mounted at the same path as on the host.",
        metavar="DIR",
    ),
]
DevicePluginDir = Annotated[
    Path | None,
    option(
        "--device-plugin-dir",
        "Give the kubelet's folder for device plugins, if it is neither the usual one nor under its root.",
        metavar="DIR",
    ),
]
CdiDir = Annotated[
    Path,
    option("--cdi-dir", "Write CDI specs to this folder, which the container runtime reads.", metavar="DIR"),
]
Kubeconfig = Annotated[
    str | None,
    option(
        "--kubeconfig",
        "Connect with this kubeconfig. The default is ~/.kube/config or a pod's service account.",
        also="KUBECONFIG",
        metavar="FILE",
    ),
]
MetricsPort = Annotated[
    int,
    option(
        "--metrics-port",
        "Serve the probes and the metrics on this port. With 0, a free port is chosen.",
        metavar="PORT",
        min=0,
        max=65535,
    ),
]
MetricsAddress = Annotated[
    str | None,
    option("--metrics-address", "Serve the probes and the metrics only on this address.", metavar="IP"),
]
ApiTimeout = Annotated[
    float, seconds_option("--api-timeout", "Give up on a request to the API server after this long.")
]
StallTimeout = Annotated[
    float,
    seconds_option("--stall-timeout", "Fail /healthz once a control loop has been stuck for this long."),
]
LogLevel = Annotated[
    Level,
    option(
        "--log-level", "Log messages of this level and above.", metavar="|".join(Level), case_sensitive=False
    ),
]
