"""Says what a move would change on each node, and what that means for each workload."""

from collections.abc import Mapping, Sequence

from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.offer import NodeOffer
from gpuyard.cli.kubectl.commands.migrate.planning.forecast import Forecast
from gpuyard.cli.kubectl.commands.migrate.planning.inputs import Inputs, read_inputs
from gpuyard.cli.kubectl.commands.migrate.planning.output import plan_result
from gpuyard.cli.kubectl.commands.migrate.planning.pod_needs import NeedsReader
from gpuyard.cli.kubectl.commands.migrate.planning.verdicts import judge
from gpuyard.cli.kubectl.commands.migrate.planning.workloads import find_workloads
from gpuyard.cli.kubectl.commands.migrate.selection import NodeSelection
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.kube.client import Client
from gpuyard.kube.objects import KubeObject


async def plan_migration(
    client: Client, selection: NodeSelection, targets: Mapping[str, Mode]
) -> CommandResult:
    """`targets` has the mode that each selected node is to get."""
    inputs = await read_inputs(client, selection, to_dra=Mode.DRA in targets.values(), workloads=True)
    return make_plan(inputs, targets, selection.unobserved)


async def predicted_offers(
    client: Client, selection: NodeSelection, targets: Mapping[str, Mode]
) -> dict[str, NodeOffer]:
    """Return what each node will offer once its old pods have ended. An unknown node is left as it is."""
    inputs = await read_inputs(client, selection, to_dra=Mode.DRA in targets.values(), workloads=False)
    return {name: after for name, (_, after) in Forecast(inputs, targets).offers.items()}


def make_plan(inputs: Inputs, targets: Mapping[str, Mode], unobserved: Sequence[str] = ()) -> CommandResult:
    forecast = Forecast(inputs, targets)
    reader = NeedsReader(
        {_key(claim): claim["spec"] for claim in inputs.claims},
        {_key(template): template["spec"]["spec"] for template in inputs.claim_templates},
        inputs.runtime_classes.classes if inputs.runtime_classes else {},
    )
    workloads = list(find_workloads(inputs.workloads, inputs.pods or (), reader))
    return plan_result(forecast, judge(forecast, workloads), unobserved)


def _key(item: KubeObject) -> tuple[str, str]:
    return item["metadata"]["namespace"], item["metadata"]["name"]
