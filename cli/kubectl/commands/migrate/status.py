"""`migrate status`: counts the nodes on each side, and names those in the middle of a move."""

from collections import Counter

from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.cluster_facts import ClusterFacts
from gpuyard.cli.kubectl.commands.migrate.next_steps import read_next_steps
from gpuyard.cli.kubectl.commands.migrate.node_move import has_taint
from gpuyard.cli.kubectl.commands.migrate.saved_state import SavedState, Step
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.output import CommandResult, Table, counted
from gpuyard.cli.kubectl.shared.physicalgpus import list_gpu_rows
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE
from gpuyard.kube.objects import Node

_COLUMNS = {
    "NODE": "node",
    "MODE": "mode",
    "STEP": "step",
    "TAINTED": "tainted",
    "CONTINUE WITH": "continueWith",
}


async def migration_status(client: Client) -> CommandResult:
    cluster = await ClusterFacts.read(client)
    all_nodes = await list_required(client, NODE)
    with_gpus = {row.node for row in await list_gpu_rows(client)}
    entries = [_entry(node, cluster) for node in all_nodes if node["metadata"]["name"] in with_gpus]
    unfinished = [entry for entry in entries if entry["continueWith"]]
    modes = Counter(entry["mode"] for entry in entries)
    served = counted(modes[Mode.DP] + modes[Mode.DRA], "node")
    parts: list[str | Table] = [
        f"gpuyard serves {served}, and observes {modes[Mode.NONE]:,}.",
        Table(entries, _COLUMNS, shown=False),  # CSV takes the first table.
        Table(unfinished, _COLUMNS),
    ]
    steps = await read_next_steps(client, cluster, all_nodes)
    data = {"nodes": entries, **steps.data}
    return CommandResult(data, [*parts, "", *steps.parts], found_problem=bool(unfinished))


def _entry(node: Node, cluster: ClusterFacts) -> Json:
    name = node["metadata"]["name"]
    saved = SavedState.of(node)
    command = None
    # Version 1 did not record that a move had finished, and recorded nothing to check a node against.
    is_version_1 = saved and not saved.partitions and not saved.plugin_gone_at and not has_taint(node)
    if saved and saved.step in (Step.WITHDRAWING, Step.RESTORED):
        command = f"kubectl gpu migrate back {name}"
    elif (saved and saved.step is not Step.DONE and not is_version_1) or has_taint(node):
        command = f"kubectl gpu migrate start {name}"
    return {
        "node": name,
        "mode": cluster.mode_of(node["metadata"].get("labels", {})),
        "step": saved.step if saved else None,
        "tainted": has_taint(node),
        "continueWith": command,
    }
