"""The subcommands and flags of `kubectl gpu migrate`."""

from dataclasses import dataclass, replace
from typing import Annotated

import typer

from gpuyard.cli.kubectl.commands.migrate.node_migration import NodeMigration
from gpuyard.cli.kubectl.commands.migrate.plan import NodeSelection, plan_migration, select_nodes
from gpuyard.cli.kubectl.shared.command import DryRun, Selector, command, group
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.options import parse_node_name

app = group("Move nodes from a device plugin to DRA, and back.")


@dataclass(frozen=True)
class MoveFlags:
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="[NODE]...", help="The names of the nodes to move.")
    ] = None
    selector: Selector = None
    max_unavailable: Annotated[
        int, typer.Option(help="Move at most this many nodes at once.", metavar="COUNT", min=1)
    ] = 1
    timeout: Annotated[
        float,
        typer.Option(help="Stop if one step on a node takes longer than this.", metavar="SECONDS", min=0),
    ] = 900
    dry_run: DryRun = False


@command(app)
async def plan(
    session: Session,
    nodes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NODE]...", help="Plan for these nodes. The default is every GPU node."),
    ] = None,
    selector: Selector = None,
) -> CommandResult:
    """Check whether the workloads would still run under DRA.

    The plan lists each workload that relies on a device plugin. This changes nothing. The exit code is 3 if
    a workload would have to be edited.
    """
    client = await session.client()
    selection = await select_nodes(client, [parse_node_name(name) for name in nodes or ()], selector)
    return await plan_migration(client, selection)


@command(app)
async def start(
    session: Session,
    flags: MoveFlags,
    force: Annotated[
        bool, typer.Option("--force", help="Move the nodes even if some workloads would not run under DRA.")
    ] = False,
) -> CommandResult:
    """Move nodes to DRA without restarting any pod.

    If the command stops or is interrupted, run it again to continue.
    """
    selection = await _select_nodes_to_move(session, flags)
    if not force:
        planned = await plan_migration(await session.client(), selection)
        if planned.found_problem:
            note = "Nothing was changed. Edit those workloads, or use --force."
            return replace(planned, parts=[*planned.parts, note])
    return await (await _migration(session, flags)).move_to_dra(list(selection.nodes))


@command(app)
async def back(session: Session, flags: MoveFlags) -> CommandResult:
    """Return nodes to their device plugin. This undoes `migrate start`."""
    selection = await _select_nodes_to_move(session, flags)
    return await (await _migration(session, flags)).move_to_device_plugin(list(selection.nodes))


async def _select_nodes_to_move(session: Session, flags: MoveFlags) -> NodeSelection:
    if not (flags.nodes or flags.selector):
        raise typer.BadParameter("name the nodes to move, or give --selector")
    names = [parse_node_name(name) for name in flags.nodes or ()]
    return await select_nodes(await session.client(), names, flags.selector)


async def _migration(session: Session, flags: MoveFlags) -> NodeMigration:
    return NodeMigration(session, await session.client(), flags.max_unavailable, flags.timeout, flags.dry_run)
