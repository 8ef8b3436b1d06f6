"""Reads from the cache what the rules of the health records need to know about the fleet."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuyard.api.gpuhealthrecord.status import Card, HealthRecord
from gpuyard.api.health import CLEAR_FAULTS_ANNOTATION
from gpuyard.api.maintenance import VALIDATION_ANNOTATION
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.healthrecord.observations import Observation
from gpuyard.domain.node_annotations import parse_validation
from gpuyard.domain.validation_stages import StageResult
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import PHYSICAL_GPU
from gpuyard.kube.objects import GenericObject


class _Interest(NamedTuple):
    gpu_ids: set[str | None]
    """The UUID, or else the serial, of each card that has a record or a fault."""
    slots: set[tuple[str, str]]


class FleetObserver:
    """It keeps nothing for a GPU that has no fault and no record, so a healthy fleet costs nothing."""

    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache
        self.clear_requests = cache.watch(PHYSICAL_GPU, clear_requests)
        self._with_faults = cache.physical_gpus.add_index(lambda view: [True] if view.reported_faults else [])
        self._interest = _Interest(set(), set())
        self._nodes: set[str] = set()
        self._last: dict[str, Observation] = {}

    def has_news(self, name: str) -> bool:
        """Return whether this PhysicalGPU has changed in a way that can change a record."""
        view = self._cache.physical_gpus.get(name)
        return self._last.get(name) != (self._observation(view) if view else None)

    def concerns_node(self, node: NodeView) -> bool:
        return node.name in self._nodes

    def observations(self, records: Mapping[str, HealthRecord]) -> list[Observation]:
        faulty = [view.gpu for view in self._with_faults.get(True, {}).values() if view.gpu]
        cards: list[Gpu | Card] = [*faulty, *(record.card for record in records.values())]
        self._interest = _Interest(
            {card.uuid or card.serial for card in cards} - {None},
            {(record.location.node, record.location.slot) for record in records.values()},
        )
        views = self._cache.physical_gpus.values() if cards else []
        self._last = {view.name: seen for view in views if (seen := self._observation(view))}
        self._nodes = {seen.node for seen in self._last.values()}
        return list(self._last.values())

    def _observation(self, view: PhysicalGpuView) -> Observation | None:
        """Return None for a GPU that no record can concern."""
        gpu = view.gpu
        if not gpu or not (
            view.reported_faults
            or (gpu.uuid or gpu.serial) in self._interest.gpu_ids
            or (view.node, gpu.address) in self._interest.slots
        ):
            return None
        node = self._cache.nodes.get(view.node)
        return Observation(
            view.node,
            gpu.address,
            Card(uuid=gpu.uuid, serial=gpu.serial, vendor=gpu.vendor, model=gpu.product_name),
            view.reported_faults,
            node_gpus=len(self._cache.gpus_by_node[view.node]),
            on_bus=gpu.on_bus,
            responds=is_condition_true(view.item, ConditionType.DRIVER_READY) and not view.is_lost_or_hung,
            node_ready=bool(node and node.ready),
            validated_faults=_validated_faults(node, gpu.address) if node else (),
            clear_requests=self.clear_requests.get(view.name) or (),
        )


def clear_requests(item: GenericObject) -> frozenset[str] | None:
    """Return the fault IDs that a person has put on a PhysicalGPU or a GPUHealthRecord, if there are any."""
    annotation = item["metadata"].get("annotations", {}).get(CLEAR_FAULTS_ANNOTATION, "")
    return frozenset(annotation.replace(",", " ").split()) or None


def _validated_faults(node: NodeView, slot: str) -> list[str]:
    validation = parse_validation(node.annotations.get(VALIDATION_ANNOTATION))
    passed = (gpu for gpu in validation.gpus if gpu.address == slot and gpu.result is StageResult.PASSED)
    return [fault_id for gpu in passed for fault_id in gpu.faults]
