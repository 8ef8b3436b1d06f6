"""`doctor`, `status`, `node`, `free`, `explain` and `top`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.kubectl.shared.command import Selector, command, group
from gpuyard.cli.kubectl.shared.output import CommandResult

if TYPE_CHECKING:
    from gpuyard.cli.kubectl.shared.session import Session

app = group()


class Order(StrEnum):
    BUSY = "busy"
    MEMORY = "memory"
    TEMPERATURE = "temperature"
    POWER = "power"
    NODE = "node"


@command(app)
async def doctor(
    session: "Session",
    kueue: Annotated[bool, typer.Option("--kueue", help="Only whether Kueue counts our classes.")] = False,
    kueue_config: Annotated[
        str, typer.Option(help="Kueue's ConfigMap.", metavar="NAMESPACE/NAME")
    ] = "kueue-system/kueue-manager-config",
    selector: Selector = None,
) -> CommandResult:
    """What the cluster lacks, and the fix. Run it before the install, with its -n, and after."""
    from gpuyard.cli.kubectl.commands.doctor.visit import examine

    return await examine(await session.client(), session.namespace, selector, kueue_config, only_kueue=kueue)


@command(app)
async def status(session: "Session", selector: Selector = None) -> CommandResult:
    """The fleet in one line, and then only the exceptions."""
    from gpuyard.cli.kubectl import overview

    return await overview.status(await session.client(), selector)


@command(app, asks=True)
async def node(session: "Session", name: Annotated[str, typer.Argument(metavar="NODE")]) -> CommandResult:
    """Every slot of a node. With its holder, its partitions, and what to do about it."""
    from gpuyard.cli.kubectl import slots

    return await slots.node(session, options.parse_node_name(name.removeprefix("node/")))


@command(app)
async def free(
    session: "Session",
    class_: Annotated[
        str | None, typer.Option("--class", help="A GPUClass, DeviceClass or resource.", metavar="NAME")
    ] = None,
    selector: Selector = None,
) -> CommandResult:
    """What is free, by class and model. With the largest request that fits on one node."""
    from gpuyard.allocator import availability

    return await availability.free(await session.client(), class_, selector)


@command(app)
async def explain(
    session: "Session",
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="POD", help="pod/NAME or job/NAME. Unset is every Pending pod that asks for a GPU."
        ),
    ] = None,
    selector: Annotated[
        str | None, typer.Option("--selector", "-l", help="Pods by label.", metavar="SELECTOR")
    ] = None,
) -> CommandResult:
    """Why a pod is Pending or stuck."""
    kind, _, name = "/".join(words or ()).strip().lower().rpartition("/")
    if kind not in ("", "po", "pod", "pods", "job", "jobs", "job.batch"):
        raise typer.BadParameter("give pod/NAME or job/NAME")
    if name and (selector or session.everywhere):
        raise typer.BadParameter("a name goes with neither --selector nor --all-namespaces")
    from gpuyard.cli.kubectl.commands.explain import explainer

    client, namespace = await session.client(), None if session.everywhere else session.effective_namespace()
    if name and namespace:
        return await (explainer.of_job if kind.startswith("job") else explainer.of_pod)(
            client, namespace, name
        )
    return await explainer.of_pending(client, namespace, selector)


@command(app, asks=True)
async def top(
    session: "Session",
    nodes: Annotated[list[str] | None, typer.Argument(metavar="[NODE]...")] = None,
    selector: Selector = None,
    sort_by: Annotated[
        Order, typer.Option(case_sensitive=False, metavar="|".join(Order), help="The highest come first.")
    ] = Order.BUSY,
    interval: Annotated[
        float, typer.Option(help="Between two looks.", metavar="SECONDS", min=0.1, max=3600)
    ] = 5,
    once: Annotated[bool, typer.Option("--once", help="As in a pipe.")] = False,
) -> CommandResult:
    """What each GPU is doing now. A live view."""
    from gpuyard.cli.kubectl import live

    return await live.top(
        session, {*map(options.parse_node_name, nodes or ())}, selector, sort_by, None if once else interval
    )
