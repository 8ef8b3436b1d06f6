"""`migrate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.kubectl.shared.command import DryRun, Selector, command, group
from gpuyard.cli.kubectl.shared.output import CommandResult

if TYPE_CHECKING:
    from gpuyard.cli.kubectl.shared.session import Session

app = group()
app.add_typer(migrate := group("From a device plugin to DRA, node by node, and back."), name="migrate")

Nodes = Annotated[list[str] | None, typer.Argument(metavar="[NODE]...")]
AtOnce = Annotated[int, typer.Option("--max-unavailable", help="How many nodes move at once.", min=1)]
Timeout = Annotated[float, typer.Option(help="How long to wait for one node.", metavar="SECONDS", min=0)]


@command(migrate)
async def plan(session: "Session", nodes: Nodes = None, selector: Selector = None) -> CommandResult:
    """What depends on the device plugin's names, and whether DRA can serve it here."""
    from gpuyard.cli.kubectl.commands.migrate import plan as survey

    client = await session.client()
    return await survey.plan(client, *await survey.chosen(client, _names(nodes), selector))


@command(migrate)
async def start(
    session: "Session",
    nodes: Nodes = None,
    selector: Selector = None,
    at_once: AtOnce = 1,
    timeout: Timeout = 900,
    force: Annotated[
        bool, typer.Option("--force", help="Even if some manifests could not be served.")
    ] = False,
    dry_run: DryRun = False,
) -> CommandResult:
    """Move nodes to DRA. No pod is restarted. If it stops, run it again."""
    from gpuyard.cli.kubectl.commands.migrate.node_migration import Mover

    mover = Mover(await session.client(), session.say, at_once, timeout, dry_run)
    return await mover.start(_names(nodes, needed=not selector), selector, force=force)


@command(migrate)
async def back(
    session: "Session",
    nodes: Nodes = None,
    selector: Selector = None,
    at_once: AtOnce = 1,
    timeout: Timeout = 900,
    dry_run: DryRun = False,
) -> CommandResult:
    """Give nodes back to the device plugin that they had."""
    from gpuyard.cli.kubectl.commands.migrate.node_migration import Mover

    mover = Mover(await session.client(), session.say, at_once, timeout, dry_run)
    return await mover.back(_names(nodes, needed=not selector), selector)


def _names(nodes: list[str] | None, *, needed: bool = False) -> list[str]:
    if needed and not nodes:
        raise typer.BadParameter("give nodes, or --selector")
    return [*map(options.parse_node_name, nodes or ())]
