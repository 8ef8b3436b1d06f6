"""`gpuyard simulate`: builds a folder that looks like the root of a GPU host, and injects faults into it."""

import time
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.help import PlainCommand, PlainGroup
from gpuyard.cli.options import option

app = typer.Typer(
    cls=PlainGroup, help="Build simulated GPU hosts, and inject faults into them.", no_args_is_help=True
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that is the simulated host's root.")]


@app.command(cls=PlainCommand)
def create(
    folder: Folder,
    gpus: Annotated[
        str | None,
        option(
            "--gpus",
            "Give the host these GPUs, such as h100:8,flex170:2. "
            "The models are a100, h100, gb200, l4, geforce, flex170, max1550, b60 and uhd770.",
            metavar="MODEL:COUNT,...",
        ),
    ] = None,
    capture: options.Capture = None,
    bundle: Annotated[
        Path | None,
        option(
            "--bundle", "Replay the node on which `gpuyard selftest --save` wrote this file.", metavar="FILE"
        ),
    ] = None,
    driver_root: Annotated[
        str,
        option(
            "--driver-root",
            "Put NVIDIA's driver in this folder of the host, such as /run/nvidia/driver.",
            metavar="DIR",
        ),
    ] = "/",
    seed: Annotated[
        str | None,
        option(
            "--seed",
            "Derive the serials and UUIDs from this text. The default is the folder's path.",
            metavar="TEXT",
        ),
    ] = None,
) -> None:
    """Build a simulated host in a new or empty folder."""
    from gpuyard.simulator import models, replay_capture
    from gpuyard.simulator.host import SimulatedHost

    if sum(map(bool, (gpus, capture, bundle))) != 1:
        raise typer.BadParameter("give one of --gpus, --nvidia-smi-xml and --bundle")
    if capture:
        host = replay_capture.create(folder, capture, driver_root)
    elif bundle:
        from gpuyard.simulator import replay_bundle

        host = replay_bundle.create(folder, bundle, driver_root)
    else:
        machine = models.machine(gpus or "", seed or str(folder.resolve()))
        machine.driver_root = driver_root
        host = SimulatedHost.create(folder, machine)
    count = len(host.machine.cards)
    noun = "GPU" if count == 1 else "GPUs"
    print(f"Built a host with {count} {noun}. See: gpuyard discover --host-root {folder}")


@app.command(cls=PlainCommand)
def fault(
    folder: Folder,
    fault: Annotated[
        str,
        typer.Argument(
            metavar="FAULT",
            help="Give lost, hang, xid=N[,gi=G[,ci=C]], overheat, ecc, remap, miscompute or clear.",
        ),
    ],
    gpu: Annotated[str, option("--gpu", "Act on the GPU at this PCI address.", metavar="PCI_ADDRESS")],
) -> None:
    """Inject a fault into one simulated GPU, or clear its faults."""
    from gpuyard.simulator.host import SimulatedHost

    SimulatedHost(folder).fault(gpu, fault)


@app.command(cls=PlainCommand)
def reboot(folder: Folder) -> None:
    """Simulate a reboot, which removes the partitions and ends some faults."""
    from gpuyard.simulator.host import SimulatedHost

    SimulatedHost(folder).reboot()


@app.command(cls=PlainCommand)
def kernel(folder: Folder) -> None:
    """Act as the host's kernel until stopped, by reacting to writes to its sysfs.

    Virtual functions and driver binding need this.
    """
    from gpuyard.simulator.host import SimulatedHost

    host = SimulatedHost(folder)
    while True:
        host.react()
        time.sleep(0.05)
