"""Removes what a policy created, in an order that leaves no pod without its agent.

Each function returns the `Ready` condition if the teardown has to wait, and is called again later.
"""

from collections.abc import Iterable, Sequence

from gpuyard.api.labels import MANAGED_BY
from gpuyard.controller.cache.views import SliceView
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.components import (
    builtin_device_classes,
    kmm,
    mps,
    runtime_classes,
    runtimes,
    vendor_exporters,
)
from gpuyard.controller.clusterpolicy.components.registry import COMPONENTS
from gpuyard.controller.clusterpolicy.plan_applier import PlanApplier
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import AGENT_NAME
from gpuyard.controller.consumers import join_names, list_claim_consumers, workloads_only
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.gpuclass import reconciler as gpuclass
from gpuyard.kube import kinds
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.consumers import GpuConsumer

# The GPUClass reconciler stops creating these once the built-in classes are gone. They are deleted here too,
# so that they are known to be gone before the claims are looked up.
_GENERATED_CLASSES = Component(gpuclass.CONDITION, [kinds.DEVICE_CLASS], lambda _: Plan(), part=gpuclass.PART)
_BEFORE_THE_AGENT = (
    vendor_exporters.COMPONENT,
    mps.COMPONENT,
    builtin_device_classes.COMPONENT,
    _GENERATED_CLASSES,
)
"""Our own pods that have claims, and the classes through which new claims could be allocated."""


def claims_in_use(consumers: Sequence[GpuConsumer]) -> ConditionResult:
    message = f"the policy's deletion waits for the pods that have GPU claims: {join_names(consumers)}"
    return ConditionResult("False", "ClaimsInUse", message)


async def remove_objects(client: Client, snapshot: Snapshot, applier: PlanApplier) -> ConditionResult | None:
    """Restore the nodes' container runtimes, and then delete the components' objects."""
    await applier.apply(runtime_classes.COMPONENT, runtime_classes.leaving(snapshot), snapshot)
    restoring = runtimes.restoring(snapshot)
    await applier.apply(runtimes.COMPONENT, restoring, snapshot)
    if restoring.condition:
        return restoring.condition

    failures = await _remove(_BEFORE_THE_AGENT, snapshot, applier)
    consumers = await list_claim_consumers(client, snapshot.slices)
    workloads = workloads_only(consumers)
    if workloads:  # Their claims were allocated just before the classes were deleted.
        return claims_in_use(workloads)
    ready_nodes = {name for name, node in snapshot.nodes.items() if node.ready}
    terminating = [consumer for consumer in consumers if consumer.node in ready_nodes]
    if terminating:
        message = (
            f"the agents stay until the exporter and MPS pods have terminated: {join_names(terminating)}"
        )
        return ConditionResult(
            "False", "TearingDown", "; ".join((message, *failures)), transient=not failures
        )

    remaining = [component for component in COMPONENTS if component not in _BEFORE_THE_AGENT]
    failures += await _remove(remaining, snapshot, applier)
    if failures:
        return ConditionResult("False", "TearingDown", "; ".join(failures))
    # An agent on a node that is down would never be seen to stop.
    if snapshot.agent_daemon_set or any(node.ready for _, node in snapshot.placed_agents):
        message = f"the policy's deletion waits for the DaemonSet {AGENT_NAME} and its pods to go"
        return ConditionResult("False", "TearingDown", message, transient=True)
    return None


async def remove_slices(client: Client, snapshot: Snapshot) -> ConditionResult | None:
    """Delete our ResourceSlices. The agents leave them, because they cannot tell this from an update."""
    query = {"labelSelector": label_selector(MANAGED_BY)}
    for item in await client.list_or_none(kinds.RESOURCE_SLICE.path(), query) or ():
        view = SliceView.from_object(item)
        if view and view.ours:
            await client.delete(kinds.RESOURCE_SLICE.path(name=item["metadata"]["name"]), item["metadata"])
    # Until now, a claim could still get these devices through a DeviceClass that somebody else owns.
    workloads = workloads_only(await list_claim_consumers(client, snapshot.slices))
    return claims_in_use(workloads) if workloads else None


async def _remove(components: Iterable[Component], snapshot: Snapshot, applier: PlanApplier) -> list[str]:
    """Delete the components' objects, and return the failures."""
    failures = []
    for component in components:
        plan = kmm.leaving(snapshot) if component is kmm.COMPONENT else Plan()
        failures += (await applier.apply(component, plan, snapshot)).failures
    return failures
