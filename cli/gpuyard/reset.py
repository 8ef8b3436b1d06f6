"""`gpuyard reset`: the process in the Job that resets NVIDIA GPUs."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.options import seconds_option
from gpuyard.domain.pci import pci_address
from gpuyard.vendors.hardware.host import Host


def reset(
    slots: Annotated[
        list[str], typer.Argument(metavar="PCI_ADDRESS...", help="The addresses of the GPUs to reset.")
    ],
    host_root: options.HostRoot = Path("/"),
    driver_root: options.DriverRoot = None,
    timeout: Annotated[float, seconds_option("--timeout", "Allow this long for each GPU.")] = 300,
) -> None:
    """Reset idle NVIDIA GPUs with the node's own nvidia-smi. Persistence mode is off meanwhile."""
    import asyncio

    from gpuyard.vendors.nvidia.hardware.driver.installation import find_driver
    from gpuyard.vendors.nvidia.hardware.smi import persistence

    addresses = list(dict.fromkeys(map(_parse_address, slots)))
    driver = find_driver(Host(host_root.resolve(), None, driver_root))
    # SIGTERM is handled like Ctrl-C, so that a pod which is told to end still turns persistence mode back on.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    print(asyncio.run(persistence.reset(driver, addresses, timeout * len(addresses))), end="")


def _parse_address(text: str) -> str:
    address = pci_address(text)
    if not address:
        raise typer.BadParameter(f"{text!r:.40} is not a PCI address such as 0000:3b:00.0")
    return address
