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
        # The stand-in for systemctl is compiled, and only NVIDIA's driver needs a compiler anyway.
        if any(card.driver == "nvidia" for card in machine.cards):
            machine.reboot_requests = 0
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
            help="Give a fault such as lost or xid=13,pid=4242, or give clear. "
            "`gpuyard simulate faults` lists them.",
        ),
    ],
    gpu: Annotated[str, option("--gpu", "Act on the GPU at this PCI address.", metavar="PCI_ADDRESS")],
) -> None:
    """Inject a fault into one simulated GPU, or clear its faults."""
    from gpuyard.simulator.host import SimulatedHost

    SimulatedHost(folder).fault(gpu, fault)


@app.command(cls=PlainCommand)
def faults() -> None:
    """List the faults that can be injected, with their options."""
    from gpuyard.simulator.faults import table

    print("\n".join(table.usage()))


@app.command(cls=PlainCommand)
def load(
    folder: Folder,
    percent: Annotated[
        int, typer.Argument(metavar="PERCENT", help="The share of time in which work runs.", min=0, max=100)
    ],
    gpu: Annotated[str, option("--gpu", "Act on the GPU at this PCI address.", metavar="PCI_ADDRESS")],
    instance: Annotated[
        int | None,
        option(
            "--instance", "Act on its MIG instance that begins at this memory slice.", metavar="SLICE", min=0
        ),
    ] = None,
    memory: Annotated[int, option("--memory", "Have this much memory in use.", metavar="MIB", min=0)] = 0,
) -> None:
    """Set the load of a simulated NVIDIA GPU, or of one of its MIG instances."""
    from gpuyard.simulator.host import SimulatedHost

    SimulatedHost(folder).set_load(gpu, percent, memory, instance)


@app.command(cls=PlainCommand)
def swap(
    folder: Folder,
    gpu: Annotated[str, option("--gpu", "Take out the card at this PCI address.", metavar="PCI_ADDRESS")],
    other_gpu: Annotated[
        str | None, option("--with", "Exchange it with the card at this PCI address.", metavar="PCI_ADDRESS")
    ] = None,
    other_host: Annotated[
        Path | None, option("--on", "Find the card of --with on this other simulated host.", metavar="DIR")
    ] = None,
    new: Annotated[bool, option("--new", "Put a new card in its place.")] = False,
    model: Annotated[
        str | None,
        option("--model", "Make the new card of this model, and not of the old one's.", metavar="MODEL"),
    ] = None,
) -> None:
    """Exchange two cards, or put a new card in a slot."""
    from gpuyard.simulator.host import SimulatedHost

    if bool(other_gpu) == new:
        raise typer.BadParameter("give one of --with and --new")
    if (other_host and new) or (model and not new):
        raise typer.BadParameter("--on goes with --with, and --model with --new")
    if other_gpu:
        SimulatedHost(folder).swap(gpu, other_gpu, SimulatedHost(other_host or folder))
    else:
        SimulatedHost(folder).replace_card(gpu, model)


@app.command(cls=PlainCommand)
def log(
    folder: Folder,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The text of the record.")],
    from_user: Annotated[
        bool, option("--from-user", "Write as a program in user space does, with facility 1.")
    ] = False,
    count: Annotated[
        int, option("--count", "Write the record this many times.", metavar="N", min=1, max=10_000_000)
    ] = 1,
    rate: Annotated[
        int | None,
        option("--rate", "Write this many records a second, and not all at once.", metavar="N", min=1),
    ] = None,
) -> None:
    """Write any text to the host's kernel log, once or as a flood."""
    from gpuyard.simulator.host import SimulatedHost

    SimulatedHost(folder).log(text, from_user=from_user, count=count, rate=rate)


@app.command(cls=PlainCommand)
def reboot(folder: Folder) -> None:
    """Simulate a reboot, which removes the partitions and ends some faults."""
    from gpuyard.simulator.host import SimulatedHost

    SimulatedHost(folder).reboot()


@app.command(cls=PlainCommand)
def kernel(folder: Folder) -> None:
    """Act as the host's kernel until stopped, by reacting to writes to its sysfs.

    Virtual functions, driver binding, resets, `systemctl reboot` and faults that come back later need this.
    """
    from gpuyard.simulator.host import SimulatedHost

    host = SimulatedHost(folder)
    reboots = host.machine.reboot_requests
    while True:
        host.react()
        if (asked := host.machine.reboot_requests) != reboots:
            reboots = asked
            host.reboot()
        time.sleep(0.05)
