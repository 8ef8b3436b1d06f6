"""`upgrade`, `smoke` and `recovery`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli.kubectl.shared.command import DryRun, Selector, command, group
from gpuyard.cli.kubectl.shared.output import CommandResult

if TYPE_CHECKING:
    from gpuyard.cli.kubectl.shared.session import Session

app = group()
app.add_typer(upgrade := group("Driver upgrades, and all other maintenance."), name="upgrade")
app.add_typer(recovery := group("Resets that wait for approval."), name="recovery")

Pool = Annotated[str | None, typer.Option(help="A GPUDriver. Unset is all.", metavar="NAME")]


@command(upgrade)
async def plan(
    session: "Session",
    pool: Annotated[str, typer.Option(help="A GPUDriver.", metavar="NAME")],
    to: Annotated[str | None, typer.Option(help="Unset is the pool's own.", metavar="VERSION")] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not ask the registry for the images.")
    ] = False,
) -> CommandResult:
    """The nodes, pods and images that an upgrade would touch."""
    from gpuyard.cli.kubectl.commands import upgrade as upgrades

    return await upgrades.plan(await session.client(), pool, to, offline=offline)


@command(upgrade)
async def status(session: "Session", pool: Pool = None) -> CommandResult:
    """Each node's step, and what blocks it."""
    from gpuyard.cli.kubectl.commands import upgrade as upgrades

    return await upgrades.status(await session.client(), pool)


@command(upgrade)
async def pause(session: "Session", pool: Pool = None, dry_run: DryRun = False) -> CommandResult:
    """Start on no further node. Those that are under way go on."""
    from gpuyard.cli.kubectl.commands import upgrade as upgrades

    return await upgrades.switch(await session.client(), pool, paused=True, dry_run=dry_run)


@command(upgrade)
async def resume(session: "Session", pool: Pool = None, dry_run: DryRun = False) -> CommandResult:
    """Go on, and start the nodes over that have failed."""
    from gpuyard.cli.kubectl.commands import upgrade as upgrades

    return await upgrades.switch(await session.client(), pool, paused=False, dry_run=dry_run)


@command(app)
async def smoke(
    session: "Session",
    nodes: Annotated[list[str] | None, typer.Argument(metavar="[NODE]...")] = None,
    selector: Selector = None,
    class_: Annotated[
        str | None,
        typer.Option("--class", help="Instead, one device of this class, as a tenant.", metavar="NAME"),
    ] = None,
    image: Annotated[
        str | None, typer.Option(help="For --class. Unset is the agent's.", metavar="IMAGE")
    ] = None,
    timeout: Annotated[float, typer.Option(help="How long to wait.", metavar="SECONDS", min=1)] = 360,
) -> CommandResult:
    """Validate free GPUs from a pod."""
    if sum(map(bool, (nodes, selector, class_))) != 1:
        raise typer.BadParameter("give nodes, or --selector, or --class")
    from gpuyard.cli.kubectl.commands import smoke as smoking

    if class_:
        return await smoking.validate_class(
            await session.client(), class_, session.effective_namespace(), image, timeout
        )
    return await smoking.of_nodes(await session.client(), nodes or [], selector, timeout)


@command(recovery, "list")
async def list_events(session: "Session") -> CommandResult:
    """The GPUs that need recovery, and how far that is."""
    from gpuyard.cli.kubectl import recoveries

    return await recoveries.events(await session.client())


@command(recovery)
async def approve(
    session: "Session",
    event: Annotated[str, typer.Argument(metavar="EVENT", help="Its ID, or the start of just one.")],
    type_: Annotated[
        str | None, typer.Option("--type", help="In place of the suggested one.", metavar="TYPE")
    ] = None,
    comment: Annotated[str | None, typer.Option(help="Kept with the approval.", metavar="TEXT")] = None,
    dry_run: DryRun = False,
) -> CommandResult:
    """Allow one attempt. It cordons the node, and a reset evicts the pods of that vendor's GPUs there."""
    from gpuyard.cli.kubectl import recoveries

    more = {"override": type_ and {"recoveryType": type_.lower()}, "comment": comment}
    given = {key: value for key, value in more.items() if value}
    return await recoveries.approve(await session.client(), event, given, dry_run=dry_run)
