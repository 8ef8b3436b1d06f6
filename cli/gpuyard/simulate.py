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
            "The models: a100, h100, gb200, l4, geforce, flex170, max1550, b60, uhd770.",
            metavar="LIST",
        ),
    ] = None,
    capture: options.Capture = None,
    bundle: Annotated[
        Path | None,
        option("--bundle", "What `gpuyard selftest --save` wrote on a real node.", metavar="FILE"),
    ] = None,
    driver_root: Annotated[
        str,
        option("--driver-root", "Where to put NVIDIA's driver, such as /run/nvidia/driver.", metavar="DIR"),
    ] = "/",
    seed: Annotated[
        str | None, option("--seed", "Decides the serials and UUIDs; the folder's path by default.")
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
    print(f"Built a host with {count} GPU{'s' * (count != 1)}. See: gpuyard discover --host-root {folder}")


@app.command()
def fault(
    folder: Folder,
    fault: Annotated[
        str,
        typer.Argument(
            metavar="FAULT", help="lost, hang, xid=N[,gi=N[,ci=N]], overheat, ecc, remap or clear."
        ),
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
