"""Flags that several commands share. Every flag has an environment variable."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import typer


def option(flag: str, help: str, *short: str, also: str | None = None, **settings: Any) -> Any:
    variable = "GPUYARD_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, *short, help=help, envvar=[variable, also] if also else variable, **settings)


def seconds(flag: str, help: str) -> Any:
    return option(flag, help, metavar="SECONDS", callback=_positive)


def node_name(value: str) -> str:
    # The kubelet lower-cases its host name too.
    name, label = value.strip().lower(), r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
    if len(name) > 253 or not re.fullmatch(rf"{label}(\.{label})*", name):
        raise typer.BadParameter(f"{value!r} is not a node's name")
    return name


def _positive(value: float) -> float:
    if not (math.isfinite(value) and value > 0):
        raise typer.BadParameter("it must be more than 0")
    return value


HostRoot = Annotated[
    Path, option("--host-root", "The host's root folder, or a simulated host.", metavar="DIR")
]
DriverRoot = Annotated[
    str | None,
    option("--driver-root", "Where on the host NVIDIA's driver is, if not in a usual place.", metavar="DIR"),
]
DriverTimeout = Annotated[float, seconds("--driver-timeout", "How long a call into a GPU driver may take.")]
Capture = Annotated[
    Path | None,
    option("--nvidia-smi-xml", "The output of `nvidia-smi -q -x` from a real node.", metavar="FILE"),
]
