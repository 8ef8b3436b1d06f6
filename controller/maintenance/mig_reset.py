"""Resets, in a maintenance of their node, the GPUs whose change of MIG mode the agent could not finish.

The agent resets an idle GPU by itself. What a maintenance adds is that the vendor's exporter leaves the node.
"""

from collections.abc import Sequence
from functools import partial

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.disruption.drainer import DrainOptions
from gpuyard.controller.framework.context import Context
from gpuyard.controller.maintenance.jobs import JobRunner, job_name
from gpuyard.controller.maintenance.rollout import NodeAction, NodeTask, Rollout, RolloutStrategy
from gpuyard.controller.maintenance.snapshot import FleetSnapshot, pci_addresses
from gpuyard.controller.maintenance.source import Priority, RolloutSource
from gpuyard.domain.digest import digest
from gpuyard.domain.node_annotations import ActiveMaintenance, MaintenanceState, parse_maintenance_state
from gpuyard.domain.partitions.planner import MODE_CHANGE_PENDING, LayoutPhase
from gpuyard.vendors.maintenance_lookup import mode_reset_provider
from gpuyard.vendors.registry import vendor_settings

OWNER_PREFIX = "mig-mode/"

_DRAIN_TIMEOUT = 600
_JOB_TIMEOUT = 600
_RETURN_TIMEOUT = 60


class MigResetRollouts(RolloutSource):
    priority = Priority.MIG_RESET

    def __init__(self, context: Context) -> None:
        self._policy = context.cache.policy
        self._jobs = JobRunner(context.client, context.installation.namespace)

    def has_work(self) -> bool:
        return bool(self._policy.spec and _is_allowed(self._policy.spec))

    async def rollouts(self, snapshot: FleetSnapshot) -> list[Rollout]:
        return reset_rollouts(snapshot, partial(self._reset, snapshot))

    async def _reset(self, snapshot: FleetSnapshot, node: str, active: ActiveMaintenance) -> str | None:
        pod = snapshot.job_pods.pod_spec(mode_reset_provider().reset_pod(snapshot.job_pods, active.slots))
        return await self._jobs.run(
            job_name(f"mig-mode-{node}", active.started), active.owner, node, pod, _JOB_TIMEOUT
        )


def reset_rollouts(snapshot: FleetSnapshot, reset: NodeAction) -> list[Rollout]:
    """Return one rollout for each node. A reset that has failed is tried again only for another layout."""
    if not _is_allowed(snapshot.spec):
        return []
    provider = mode_reset_provider()
    drain = DrainOptions(_DRAIN_TIMEOUT, evicts=provider.may_evict(snapshot.spec))
    strategy = RolloutStrategy(
        gpu_drain=drain.allowing(snapshot.spec.disruption.pod_deletion, "disruption.podDeletion"),
        return_timeout=_RETURN_TIMEOUT,
    )
    rollouts = []
    for node, gpus in snapshot.gpus_by_node.items():
        owner = f"{OWNER_PREFIX}{node}"
        active = snapshot.active(node, owner)
        pending = _pending(gpus)
        # Once the driver is released, the GPUs no longer report that they wait.
        if active and active.step.reached(MaintenanceStep.RELEASING):
            revision = active.revision
            addresses = active.slots
        elif pending:
            revision = _revision(pending)
            addresses = pci_addresses(pending)
        else:
            continue
        tasks = {} if _has_failed(snapshot.state(node), node, revision) else {node: NodeTask(addresses)}
        rollouts.append(
            Rollout(owner, revision, provider.vendor, strategy, tasks, reset, verify_gpu=_verify_mode)
        )
    return rollouts


def will_reset(node: NodeView, gpus: Sequence[PhysicalGpuView], spec: PolicySpec) -> bool:
    """Return whether a maintenance is under way, or still to come, for the node's GPUs that wait."""
    try:
        state = parse_maintenance_state(node.annotations.get(MAINTENANCE_ANNOTATION))
    except GpuyardError:
        return False  # Maintenance does not touch a node whose annotation it cannot read.
    return _is_allowed(spec) and not _has_failed(state, node.name, _revision(_pending(gpus)))


def _is_allowed(spec: PolicySpec) -> bool:
    """A policy that runs the vendor's exporter needs these resets too, since that keeps every GPU open."""
    provider = mode_reset_provider()
    return provider.may_evict(spec) or vendor_settings(spec)[provider.vendor].exporter is not None


def _revision(pending: Sequence[PhysicalGpuView]) -> str:
    return digest(sorted((view.name, view.layout) for view in pending))


def _has_failed(state: MaintenanceState, node: str, revision: str) -> bool:
    outcome = state.outcome(f"{OWNER_PREFIX}{node}", revision)
    return bool(outcome and outcome.failure)


def _pending(gpus: Sequence[PhysicalGpuView]) -> list[PhysicalGpuView]:
    """Return the GPUs whose layout waits for a reset."""
    vendor = mode_reset_provider().vendor
    pending = []
    for view in gpus:
        layout_name, _ = view.layout
        if not (layout_name and view.gpu and view.gpu.vendor == vendor and view.gpu.on_bus):
            continue
        if view.reason(ConditionType.CONFIGURED) == MODE_CHANGE_PENDING:
            pending.append(view)
    return pending


def _verify_mode(view: PhysicalGpuView, active: ActiveMaintenance) -> str | None:
    was_reset = view.gpu and view.gpu.address in active.slots
    is_pending = view.reason(ConditionType.CONFIGURED) in (MODE_CHANGE_PENDING, LayoutPhase.RESETTING)
    return "the change of MIG mode is still pending, and needs a reboot" if was_reset and is_pending else None
