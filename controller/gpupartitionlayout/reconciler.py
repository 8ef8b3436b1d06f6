"""Writes each GPUPartitionLayout's status, from what the agents report in the PhysicalGPUs."""

from collections.abc import Iterator, Sequence

from gpuyard.api.gpupartitionlayout.crd import MAX_LISTED
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.domain.partitions.layouts import DesiredLayout, Layout, desired_by_address
from gpuyard.domain.partitions.planner import FAILING, MODE_CHANGE_PENDING, LayoutPhase
from gpuyard.domain.pci import pci_order
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import GPU_PARTITION_LAYOUT
from gpuyard.kube.objects import GenericObject
from gpuyard.vendors.registry import vendor_profiles

_WAITING = "Waiting"
_STEPS_WORST_FIRST = (
    LayoutPhase.IMPOSSIBLE,
    FAILING,
    MODE_CHANGE_PENDING,
    LayoutPhase.BLOCKED,
    LayoutPhase.RESETTING,
    LayoutPhase.PARTITIONING,
    _WAITING,
    LayoutPhase.SETTLED,
)
# Every agent in the cluster is sent each new status, so changes are batched for longer in a larger cluster.
_BATCH_SECONDS = 0.5
_BATCH_SECONDS_PER_GPU = 0.001


class GpuPartitionLayoutReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "layout status")
        self._layouts = self.cache.objects(GPU_PARTITION_LAYOUT)
        self.watch(self._layouts, self.cache.physical_gpus, self.cache.nodes)

    def trigger(self, debounce: float = 1) -> None:
        batch_seconds = _BATCH_SECONDS + self.cache.physical_gpus.size * _BATCH_SECONDS_PER_GPU
        self.loop.trigger_after(debounce * batch_seconds)

    async def reconcile(self) -> None:
        items = self._layouts.values()
        if not items:
            return
        layouts = [Layout.from_object(item) for item in items]
        steps_by_layout: dict[str, list[Json]] = {}
        for node in self.cache.nodes.values():
            for layout_name, step in _steps_of_node(node, self.cache.gpus_of(node.name), layouts):
                steps_by_layout.setdefault(layout_name, []).append(step)
        for item in items:
            steps = steps_by_layout.get(item["metadata"]["name"], [])
            await self.context.status.write(GPU_PARTITION_LAYOUT, item, status(item, steps))


def status(item: GenericObject, steps: Sequence[Json]) -> Json:
    """Return a layout's status, given the progress of each GPU that follows it."""
    ordered = sorted(steps, key=lambda gpu: (_STEPS_WORST_FIRST.index(gpu["step"]), gpu["node"], gpu["slot"]))
    settled = sum(gpu["step"] == LayoutPhase.SETTLED for gpu in steps)
    if not steps:
        message = "the layout selects no GPU that gpuyard manages and that no older layout already selects"
        ready = ConditionResult("False", "NoGPUs", message)
    elif settled == len(steps):
        message = f"every selected GPU is partitioned as the layout asks, {settled} in all"
        ready = ConditionResult("True", LayoutPhase.SETTLED.value, message)
    else:
        worst = ordered[0]
        message = f"{worst['node']}/{worst['slot']}: {worst.get('message', '')}"
        ready = ConditionResult("False", worst["step"], message)
    return {
        "observedGeneration": item["metadata"]["generation"],
        "conditions": [ready.to_condition(item, "Ready")],
        "selected": len(steps),
        "settled": settled,
        "gpus": ordered[:MAX_LISTED],
    }


def _steps_of_node(
    node: NodeView, views: Sequence[PhysicalGpuView], layouts: Sequence[Layout]
) -> Iterator[tuple[str, Json]]:
    """Yield the name of the layout and the progress of each of the node's GPUs that follows one."""
    by_address = {view.gpu.address: view for view in views if view.gpu}
    gpus = sorted((view.gpu for view in views if view.gpu), key=lambda gpu: pci_order(gpu.address))
    for vendor, profile in vendor_profiles().items():
        of_vendor = [gpu for gpu in gpus if gpu.vendor == vendor]
        technology = profile.upstream.partition_technology
        for address, desired in desired_by_address(layouts, node.labels, of_vendor, technology).items():
            view = by_address[address]
            if conditions_by_type(view.item).get(ConditionType.SELECTED, {}).get("status") != "False":
                yield desired.source, _step(view, address, desired)


def _step(view: PhysicalGpuView, address: str, desired: DesiredLayout) -> Json:
    configured = conditions_by_type(view.item).get(ConditionType.CONFIGURED, {})
    step = configured.get("reason")
    message = configured.get("message")
    if view.layout != (desired.source, desired.generation) or step not in _STEPS_WORST_FIRST:
        step = _WAITING
        message = "the node's agent has not acted yet, or the GPU does not respond"
    entry = {"node": view.node, "slot": address, "step": step}
    if message:
        entry["message"] = message
    return entry
