"""Resets, as a maintenance of their node, the GPUs whose change of MIG mode the agent could not finish.

The agent resets an idle GPU by itself. What a maintenance adds is that the DCGM Exporter leaves the node.
"""

from collections.abc import Sequence
from functools import partial

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance import job_pod
from gpuyard.controller.maintenance.jobs import JobRunner, job_name
from gpuyard.controller.maintenance.rollout import (
    DrainOptions,
    FleetSnapshot,
    NodeTask,
    Rollout,
    RolloutStrategy,
    pci_addresses,
)
from gpuyard.domain import node_annotations
from gpuyard.domain.digest import digest
from gpuyard.domain.node_annotations import ActiveMaintenance, MaintenanceState
from gpuyard.domain.partitions import planner
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.vendors.nvidia.profile.readings import VENDOR

_SECONDS = 600


def is_allowed(spec: PolicySpec) -> bool:
    """A policy that runs the DCGM Exporter needs it too, since the exporter keeps every GPU open."""
    return spec.nvidia.reset_for_mig_mode or VENDOR in spec.daemons


def will_reset(node: NodeView, slots: Sequence[PhysicalGpuView], spec: PolicySpec) -> bool:
    """Returns whether a maintenance is under way, or still to come, for the node's GPUs that wait."""
    try:
        stored = node_annotations.parse_maintenance_state(node.annotations.get(MAINTENANCE_ANNOTATION))
    except GpuyardError:
        return False  # The engine does not touch a node whose record it cannot read.
    return is_allowed(spec) and not _has_failed(stored, node.name, _revision(_pending(slots)))


def rollouts(view: FleetSnapshot, jobs: JobRunner) -> list[Rollout]:
    """Returns one for each node. A maintenance that has failed is tried again only for another layout."""
    removal = DrainOptions(_SECONDS, evicts=view.spec.nvidia.reset_for_mig_mode)
    removal = removal.allowing(view.spec.disruption.pod_deletion, "disruption.podDeletion")
    manner, found = RolloutStrategy(gpu_drain=removal, return_timeout=60), []
    for node in view.gpus_by_node if is_allowed(view.spec) else ():
        pending = _pending(view.gpus_by_node[node])
        revision, slots = _revision(pending), pci_addresses(pending)
        if (current := view.active(node, _owner(node))) and current.step.reached(MaintenanceStep.RELEASING):
            revision, slots = current.revision, current.slots
        if slots:
            tasks = {} if _has_failed(view.state(node), node, revision) else {node: NodeTask(slots)}
            act = partial(_reset, view, jobs)
            found.append(Rollout(_owner(node), revision, VENDOR, manner, tasks, act, verify_gpu=_unchanged))
    return found


def _owner(node: str) -> str:
    return f"mig-mode/{node}"


def _revision(pending: Sequence[PhysicalGpuView]) -> str:
    return digest(sorted((slot.name, slot.layout) for slot in pending))


def _has_failed(stored: MaintenanceState, node: str, revision: str) -> bool:
    outcome = stored.outcome(_owner(node), revision)
    return bool(outcome and outcome.failure)


def _pending(slots: Sequence[PhysicalGpuView]) -> list[PhysicalGpuView]:
    cards = [slot for slot in slots if slot.gpu and slot.gpu.vendor == VENDOR and slot.gpu.on_bus]
    return [slot for slot in cards if slot.layout[0] and _step(slot) == planner.MODE_CHANGE_PENDING]


def _step(slot: PhysicalGpuView) -> str | None:
    reason: str | None = conditions_by_type(slot.item).get(ConditionType.CONFIGURED, {}).get("reason")
    return reason


def _unchanged(slot: PhysicalGpuView, current: ActiveMaintenance) -> str | None:
    was_reset = slot.gpu and slot.gpu.address in current.slots
    waits = _step(slot) in (planner.MODE_CHANGE_PENDING, planner.LayoutPhase.RESETTING)
    return "its MIG mode still waits, and needs a reboot" if was_reset and waits else None


async def _reset(view: FleetSnapshot, jobs: JobRunner, node: str, current: ActiveMaintenance) -> str | None:
    pod = job_pod.base(view) | job_pod.nvidia_reset(view, current.slots)
    return await jobs.run(job_name(f"mig-mode-{node}", current.started), current.owner, node, pod, _SECONDS)
