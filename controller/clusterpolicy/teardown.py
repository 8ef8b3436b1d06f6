"""Removes what a policy made, in an order that strands no pod."""

from collections.abc import Awaitable, Callable, Sequence

from gpuyard.api.labels import MANAGED_BY
from gpuyard.controller import consumers
from gpuyard.controller.cache.views import SliceView
from gpuyard.controller.clusterpolicy.component import Component
from gpuyard.controller.clusterpolicy.components import (
    builtin_device_classes,
    gpu_classes,
    mps,
    vendor_exporters,
)
from gpuyard.controller.clusterpolicy.components.registry import COMPONENTS
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import AGENT_NAME
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube import kinds
from gpuyard.kube.client import Client, label_selector


def claims_in_use(found: Sequence[consumers.GpuConsumer]) -> ConditionResult:
    message = f"deletion waits for the pods that have GPU claims: {consumers.join_names(found)}"
    return ConditionResult("False", "ClaimsInUse", message)


async def remove_objects(
    client: Client, snapshot: Snapshot, remove: Callable[[Component], Awaitable[list[str]]]
) -> ConditionResult | None:
    """What is still in the way, if anything. `remove` returns its failures."""
    first = vendor_exporters.COMPONENT, mps.COMPONENT, builtin_device_classes.COMPONENT, gpu_classes.COMPONENT
    failures = [failure for component in first for failure in await remove(component)]
    found = await consumers.list_claim_consumers(client, snapshot.slices)
    if late := consumers.workloads_only(found):  # It was allocated just before its class went.
        return claims_in_use(late)
    if ending := [own for own in found if own.node in snapshot.nodes and snapshot.nodes[own.node].ready]:
        message = f"waiting for the exporter and MPS pods to end: {consumers.join_names(ending)}"
        return ConditionResult(
            "False", "TearingDown", "; ".join((message, *failures)), transient=not failures
        )
    for component in COMPONENTS:
        if component not in first:
            failures += await remove(component)
    if failures:
        return ConditionResult("False", "TearingDown", "; ".join(failures))
    # An agent on a node that is down would never be seen to end.
    running = any(node.ready for _, node in snapshot.placed_agents)
    if running or snapshot.agent_daemon_set:
        message = f"waiting for the DaemonSet {AGENT_NAME} and its pods to go"
        return ConditionResult("False", "TearingDown", message, transient=True)
    return None


async def remove_slices(client: Client, snapshot: Snapshot) -> ConditionResult | None:
    """The agents leave theirs, as they cannot tell this from an update."""
    for item in (
        await client.list_or_none(kinds.RESOURCE_SLICE.path(), {"labelSelector": label_selector(MANAGED_BY)})
        or ()
    ):
        if (summary := SliceView.from_object(item)) and summary.ours:
            await client.delete(kinds.RESOURCE_SLICE.path(name=item["metadata"]["name"]), item["metadata"])
    found = consumers.workloads_only(
        await consumers.list_claim_consumers(client, snapshot.slices)
    )  # Somebody's own class may have led to them.
    return claims_in_use(found) if found else None
