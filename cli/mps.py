"""`gpuyard mps`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.logs import logged
from gpuyard.vendors.host import Host


def mps(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The claim's, which the agent writes to.")],
    host_root: options.HostRoot = Path("/"),
    driver_root: options.DriverRoot = None,
    driver_timeout: options.DriverTimeout = 10,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Run one claim's MPS daemons. The controller starts this where it is needed."""
    from gpuyard.vendors.nvidia.hardware.supervisor import supervise

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with logged(log_level):
        supervise(Host(host_root.resolve(), None, driver_root, driver_timeout), folder.absolute())
