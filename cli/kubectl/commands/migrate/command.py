"""The subcommands and flags of `kubectl gpu migrate`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated

import typer

from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.cluster_facts import ClusterFacts
from gpuyard.cli.kubectl.commands.migrate.next_steps import read_next_steps
from gpuyard.cli.kubectl.commands.migrate.node_move import MoveOptions, lift_leftover_taints
from gpuyard.cli.kubectl.commands.migrate.plan import plan_migration, predicted_offers
from gpuyard.cli.kubectl.commands.migrate.rollback import Rollback
from gpuyard.cli.kubectl.commands.migrate.rollout import move_nodes
from gpuyard.cli.kubectl.commands.migrate.saved_state import SavedState
from gpuyard.cli.kubectl.commands.migrate.selection import NodeSelection, select_nodes
from gpuyard.cli.kubectl.commands.migrate.status import migration_status
from gpuyard.cli.kubectl.commands.migrate.takeover import Takeover, has_arrived
from gpuyard.cli.kubectl.shared.command import DryRun, Selector, command, group
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.options import parse_node_name

app = group("Move nodes from a vendor's stack or to DRA, and back.")


class TargetMode(StrEnum):
    DP = "dp"
    DRA = "dra"


To = Annotated[
    TargetMode | None,
    typer.Option(
        help="The mode to move to. By default, a node keeps the target of its last move, a node of another "
        "stack gets the policy's mode, and any other node gets dra."
    ),
]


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
    to: To = None,
) -> CommandResult:
    """Check whether the workloads would still run after the move.

    The plan compares what the nodes offer before and after, for each workload. This changes nothing. The
    exit code is 3 if a workload would have to be edited, or a node would offer less.
    """
    client = await session.client()
    selection = await select_nodes(client, [parse_node_name(name) for name in nodes or ()], selector)
    return await plan_migration(client, selection, _targets(selection, await ClusterFacts.read(client), to))


@command(app)
async def start(
    session: Session,
    flags: MoveFlags,
    to: To = None,
    force: Annotated[
        bool, typer.Option("--force", help="Move the nodes even if the plan has found a problem.")
    ] = False,
) -> CommandResult:
    """Move nodes to gpuyard, or to DRA, without restarting any pod.

    This stops the GPU Operator's components on each node, sets the node's mode, and checks that it offers
    what it did. If the command stops or is interrupted, run it again to continue.
    """
    selection = await _select_nodes_to_move(session, flags)
    client = await session.client()
    cluster = await ClusterFacts.read(client)
    targets = _targets(selection, cluster, to)
    to_plan = []
    for name, node in selection.nodes.items():
        saved = SavedState.of(node)
        # A node in the middle of its move has passed the plan, and what it offers now says nothing.
        is_under_way = saved and saved.is_moving_to(targets[name])
        if not has_arrived(node, targets[name], cluster) and (force or not is_under_way):
            to_plan.append(name)
    predicted = {}
    if to_plan:
        unplanned = _narrowed(selection, to_plan)
        unplanned_targets = {name: targets[name] for name in to_plan}
        if not force:
            planned = await plan_migration(client, unplanned, unplanned_targets)
            if planned.found_problem:
                note = "Nothing was changed. Mend what the plan names, or use --force."
                return replace(planned, parts=[*planned.parts, note])
        predicted = await predicted_offers(client, unplanned, unplanned_targets)

    options = MoveOptions(flags.timeout, flags.dry_run, force)
    moves = [
        Takeover(session, client, cluster, options, name, targets[name], predicted.get(name))
        for name in selection.nodes
    ]
    result = await move_nodes(session, moves, flags.max_unavailable, dry_run=flags.dry_run)
    if result.found_problem or flags.dry_run or not cluster.stack:
        return result
    steps = await read_next_steps(client, cluster)
    again = "`kubectl gpu migrate status` prints these steps again."
    return CommandResult({**result.data, **steps.data}, [*result.parts, "", *steps.parts, again])


@command(app)
async def back(
    session: Session,
    flags: MoveFlags,
    force: Annotated[
        bool, typer.Option("--force", help="Go back even if a node then offers something else than before.")
    ] = False,
) -> CommandResult:
    """Return nodes to what served them before. This undoes `migrate start`."""
    selection = await _select_nodes_to_move(session, flags)
    client = await session.client()
    cluster = await ClusterFacts.read(client)
    options = MoveOptions(flags.timeout, flags.dry_run, force)
    moves = [Rollback(session, client, cluster, options, name) for name in selection.nodes]
    return await move_nodes(session, moves, flags.max_unavailable, dry_run=flags.dry_run)


@command(app)
async def status(session: Session) -> CommandResult:
    """Show how far the migration is, and which steps are left.

    The steps say how to hand over the driver and remove the GPU Operator in this cluster. This changes
    nothing. The exit code is 3 if a node is in the middle of a move.
    """
    return await migration_status(await session.client())


async def _select_nodes_to_move(session: Session, flags: MoveFlags) -> NodeSelection:
    if not (flags.nodes or flags.selector):
        raise typer.BadParameter("name the nodes to move, or give --selector")
    names = [parse_node_name(name) for name in flags.nodes or ()]
    client = await session.client()
    selection = await select_nodes(client, names, flags.selector)
    if not flags.dry_run:
        await lift_leftover_taints(client, selection.nodes.values())
    return selection


def _targets(selection: NodeSelection, cluster: ClusterFacts, to: TargetMode | None) -> dict[str, Mode]:
    return {name: Mode(to) if to else cluster.default_target(node) for name, node in selection.nodes.items()}


def _narrowed(selection: NodeSelection, names: Collection[str]) -> NodeSelection:
    nodes = {name: selection.nodes[name] for name in names}
    return replace(selection, nodes=nodes, gpus=[row for row in selection.gpus if row.node in nodes])
