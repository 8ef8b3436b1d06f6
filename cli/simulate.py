"""`gpuyard simulate`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.options import option

app = typer.Typer(help="Build simulated GPU hosts, and break them.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The simulated host's root.")]


@app.command()
def create(
    folder: Folder,
    gpus: Annotated[
        str | None,
        option(
            "--gpus",
            "Models and counts, as in h100:8,flex170:2. "
            "The models: a100, h100, gb200, l4, geforce, flex170, max1550, b60.",
            metavar="LIST",
        ),
    ] = None,
    capture: options.Capture = None,
    driver_root: Annotated[
        str,
        option("--driver-root", "Where to put NVIDIA's driver, such as /run/nvidia/driver.", metavar="DIR"),
    ] = "/",
    seed: Annotated[
        str | None, option("--seed", "Decides the serials and UUIDs; the folder's path by default.")
    ] = None,
) -> None:
    """Build a simulated host in a new or empty folder."""
    from gpuyard.simulator import models, replay
    from gpuyard.simulator.host import SimulatedHost

    if capture and not gpus:
        machine = replay.machine(capture)
    elif gpus and not capture:
        machine = models.machine(gpus, seed or str(folder.resolve()))
    else:
        raise typer.BadParameter("give one of --gpus and --nvidia-smi-xml")
    machine.driver_root = driver_root
    SimulatedHost.create(folder, machine)
    count = len(machine.cards)
    print(f"Built a host with {count} GPU{'s' * (count != 1)}. See: gpuyard discover --host-root {folder}")


@app.command()
def fault(
    folder: Folder,
    fault: Annotated[
        str, typer.Argument(metavar="FAULT", help="lost, hang, xid=N, overheat, ecc, remap or clear.")
    ],
    gpu: Annotated[str, option("--gpu", "The GPU's PCI address.", metavar="PCI_ADDRESS")],
) -> None:
    """Inject a fault into one GPU, or heal it."""
    from gpuyard.simulator.host import SimulatedHost

    SimulatedHost(folder).fault(gpu, fault)


@app.command()
def reboot(folder: Folder) -> None:
    """Lose the partitions, and the faults that a reboot would end."""
    from gpuyard.simulator.host import SimulatedHost

    SimulatedHost(folder).reboot()


@app.command()
def kernel(folder: Folder) -> None:
    """Answer writes to sysfs, for virtual functions and driver binding, until stopped."""
    from gpuyard.simulator.host import SimulatedHost

    host = SimulatedHost(folder)
    while True:
        host.react()
        time.sleep(0.05)
