"""Says in each GPUPartitionLayout's status how far its GPUs are. The agents do the work."""

from collections.abc import Iterator, Sequence

from gpuyard.api.gpupartitionlayout.crd import MAX_LISTED
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView, group_by_node
from gpuyard.controller.framework.status import write_status
from gpuyard.domain.partitions import layouts as shapes
from gpuyard.domain.partitions.layouts import DesiredLayout, Layout
from gpuyard.domain.partitions.planner import FAILING, MODE_CHANGE_PENDING, LayoutPhase
from gpuyard.domain.pci import pci_order
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type, make_condition
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.kinds import GPU_PARTITION_LAYOUT
from gpuyard.vendors.registry import vendor_profiles

_WAITING = "Waiting"
# The worst first.
_STEPS = (
    LayoutPhase.IMPOSSIBLE,
    FAILING,
    MODE_CHANGE_PENDING,
    LayoutPhase.BLOCKED,
    LayoutPhase.RESETTING,
    LayoutPhase.PARTITIONING,
    _WAITING,
    LayoutPhase.SETTLED,
)
_GATHER_SECONDS = 0.5
# Every agent in the fleet is sent each new status.
_SECONDS_A_GPU = 0.001


class GpuPartitionLayoutReconciler:
    def __init__(self, client: Client, observer: ClusterCache) -> None:
        self.loop = ControlLoop("layout status", self._pass, None, longest_wait=client.timeout)
        self._client = client
        self._observer = observer
        for index in (observer.layouts, observer.physical_gpus, observer.nodes):
            index.on_change(
                lambda: self.loop.trigger_after(
                    _GATHER_SECONDS + observer.physical_gpus.size * _SECONDS_A_GPU
                )
            )

    async def _pass(self) -> None:
        observer = self._observer
        if not (
            (items := observer.layouts.values())
            and observer.physical_gpus.sync_count
            and observer.nodes.sync_count
        ):
            return
        steps: dict[str, list[Json]] = {}
        for slot, shape in self._followers(list(map(Layout.from_object, items))):
            steps.setdefault(shape.source, []).append(_step(slot, shape))
        for item in items:
            await write_status(
                self._client,
                GPU_PARTITION_LAYOUT,
                item,
                status(item, steps.get(item["metadata"]["name"], [])),
            )

    def _followers(self, layouts: Sequence[Layout]) -> Iterator[tuple[PhysicalGpuView, DesiredLayout]]:
        slots, known = group_by_node(self._observer.physical_gpus.values()), vendor_profiles()
        for node in self._observer.nodes.values():
            own = {slot.gpu.address: slot for slot in slots.get(node.name, ()) if slot.gpu}
            gpus = [gpu for address in sorted(own, key=pci_order) if (gpu := own[address].gpu)]
            for vendor, dialect in known.items():
                cards = [gpu for gpu in gpus if gpu.vendor == vendor]
                for address, shape in shapes.desired_by_address(
                    layouts, node.labels, cards, dialect.upstream.partition_technology
                ).items():
                    if (
                        conditions_by_type(own[address].item).get(ConditionType.SELECTED, {}).get("status")
                        != "False"
                    ):
                        yield own[address], shape


def status(item: Json, steps: Sequence[Json]) -> Json:
    ordered = sorted(steps, key=lambda own: (_STEPS.index(own["step"]), own["node"], own["slot"]))
    settled = sum(own["step"] == LayoutPhase.SETTLED for own in steps)
    if not steps:
        verdict = "False", "NoGPUs", "it selects no GPU that gpuyard manages and no older layout has"
    elif settled == len(steps):
        verdict = "True", LayoutPhase.SETTLED.value, f"GPUs that have their shape: {settled}"
    else:
        worst = ordered[0]
        verdict = "False", worst["step"], f"{worst['node']}/{worst['slot']}: {worst.get('message', '')}"
    return {
        "observedGeneration": item["metadata"]["generation"],
        "conditions": [make_condition(item, "Ready", *verdict)],
        "selected": len(steps),
        "settled": settled,
        "gpus": ordered[:MAX_LISTED],
    }


def _step(slot: PhysicalGpuView, shape: DesiredLayout) -> Json:
    assert slot.gpu
    said = conditions_by_type(slot.item).get(ConditionType.CONFIGURED, {})
    step, message = said.get("reason"), said.get("message")
    if slot.layout != (shape.source, shape.generation) or step not in _STEPS:
        step, message = _WAITING, "its agent has not acted yet, or the GPU does not answer"
    return {"node": slot.node, "slot": slot.gpu.address, "step": step} | (
        {"message": message} if message else {}
    )
