"""Chooses the GPUs that a validation tests, and says why one cannot be tested."""

from collections.abc import Sequence

from gpuyard.api.maintenance import agent_maintenance_mode
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.maintenance.gpu_readiness import is_expected_to_work
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.validation.claims import (
    device_name,
    extended_resource,
    is_partitioned,
    tested_address,
    uses_dra,
)
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.planner import LayoutPhase
from gpuyard.domain.pci import pci_address
from gpuyard.kube.conditions import conditions_by_type, is_condition_true

_MAX_REQUESTS = 32
"""A ResourceClaim can have no more."""


def idle_gpus(snapshot: FleetSnapshot, node: str, vendors: Sequence[str]) -> list[Gpu]:
    """Return the idle GPUs that are in service. A test must neither disturb a GPU's work nor fail for it."""
    gpus = []
    for vendor in vendors:
        for view in snapshot.vendor_gpus(node, vendor):
            is_offered = is_expected_to_work(view) and not is_out_of_service(snapshot, view)
            if not (view.gpu and is_offered) or snapshot.is_in_use(view) or obstacle(view):
                continue
            if uses_dra(snapshot, node):
                gpus.append(view.gpu)
            elif extended_resource(snapshot, view.gpu):
                gpus.append(view.gpu)
                if _gives_one_gpu_a_container(view.gpu):
                    break
    return gpus[:_MAX_REQUESTS]


def _gives_one_gpu_a_container(gpu: Gpu) -> bool:
    """Return whether a request for several replicas would be refused, or be served from a single GPU."""
    config = gpu.plugin_config
    return bool(config and config.replicas and (config.one_per_container or config.packs))


def is_out_of_service(snapshot: FleetSnapshot, view: PhysicalGpuView) -> bool:
    """Return whether no part of the GPU is on offer, so that no tenant can race the controller for it."""
    if view.gpu and agent_maintenance_mode(snapshot.nodes[view.node].labels, view.gpu.vendor):
        return True
    has_whole_fault = any(fault.device is None for fault in view.reported_faults)
    return has_whole_fault or is_condition_true(view.item, ConditionType.CORDONED)


def gpus_with_followed_faults(snapshot: FleetSnapshot, node: str) -> list[PhysicalGpuView]:
    """Return the GPUs whose faults all began in another place, and so end once they pass a validation."""
    return [
        view
        for view in snapshot.gpus(node)
        if view.reported_faults and all(fault.origin for fault in view.reported_faults)
    ]


def obstacle(view: PhysicalGpuView) -> str | None:
    """Return why no pod could test the GPU, even if it were free."""
    gpu = view.gpu
    conditions = conditions_by_type(view.item)
    if not gpu:
        return "the agent has not described it yet"
    if view.is_lost_or_hung:
        return f"it does not answer: {conditions[ConditionType.HEALTHY].get('message', '')}"
    if gpu.passthrough or gpu.pci.on_vfio:
        return "it is passed through to virtual machines"
    for name in (ConditionType.PRESENT, ConditionType.DRIVER_READY, ConditionType.SELECTED):
        if not is_condition_true(view.item, name):
            return conditions.get(name, {}).get("message") or f"its condition {name} is not true"
    # A GPU whose layout is impossible stays as it is, so it can be tested too.
    is_refused = view.reason(ConditionType.CONFIGURED) == LayoutPhase.IMPOSSIBLE
    if not (is_refused or is_condition_true(view.item, ConditionType.CONFIGURED)):
        return "its partitions are being changed"
    if is_partitioned(gpu) and not any(partition.uuid for partition in gpu.partitions):
        return "it is partitioned, but has no partition"
    # The address comes from the node and goes into a CEL expression, so it must be nothing but an address.
    address = tested_address(gpu)
    return None if pci_address(address) == address else "its PCI address is not valid"


def direct_obstacle(view: PhysicalGpuView) -> str | None:
    """Return why the controller could not allocate the GPU to a pod by itself, even if it were free."""
    if problem := obstacle(view):
        return problem
    if view.gpu and not device_name(view.gpu):
        return "each of its partitions is split into compute instances, which are tested only in service"
    return None
