"""`gpuyard mps`: the process in the pod that runs NVIDIA's Multi-Process Service for one claim."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.options import option
from gpuyard.vendors.hardware.host import Host


def mps(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="The folder in which the agent describes the claim's daemons."),
    ],
    dev: Annotated[
        Path | None, option("--dev", "Exit if this folder lacks a device node that is needed.", metavar="DIR")
    ] = None,
    host_root: options.HostRoot = Path("/"),
    driver_root: options.DriverRoot = None,
    driver_timeout: options.DriverTimeout = 10,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Run the MPS daemons of one claim, through which its containers share a GPU."""
    from gpuyard.vendors.nvidia.hardware.mps.supervisor import supervise

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with json_logging(log_level):
        supervise(Host(host_root.resolve(), None, driver_root, driver_timeout), folder.absolute(), dev)
