"""Describes each remediation's open attempt as a rollout. Only an attempt that is on record is run."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

from gpuyard.api.gpuremediation.crd import Attempt
from gpuyard.api.gpuremediation.names import Step
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.disruption.drainer import DrainOptions
from gpuyard.controller.gpuremediation import attempts
from gpuyard.controller.gpuremediation.cards import LocatedGpu, is_another_card, located, reset_group
from gpuyard.controller.gpuremediation.inputs import OWNER_PREFIX, Remediation, is_enabled
from gpuyard.controller.maintenance.rollout import NodeTask, Rollout, RolloutStrategy
from gpuyard.controller.maintenance.snapshot import FleetSnapshot, pci_addresses
from gpuyard.domain.node_annotations import ActiveMaintenance

_DRAIN_TIMEOUT = 600
_NODE_DRAIN_TIMEOUT = 1800
# After a boot, a driver's container may first have to build its module.
_RETURN_TIMEOUT = 1200
# A reboot needs no closed driver, and a hung one would never close.
_REBOOT_STEPS = (
    MaintenanceStep.EVICTING,
    MaintenanceStep.ACTING,
    MaintenanceStep.RETURNING,
    MaintenanceStep.VALIDATING,
)


class Actions(Protocol):
    """The step `Acting` of a reset and of a reboot. Each is a `NodeAction`, given a snapshot."""

    async def reset(self, snapshot: FleetSnapshot, node: str, active: ActiveMaintenance) -> str | None:
        """Reset `active.heals[0]`, together with the rest of `active.slots`."""

    async def reboot(self, snapshot: FleetSnapshot, node: str, active: ActiveMaintenance) -> str | None:
        """Reboot the node, unless it has left the boot `active.subject`, and wait until it is back."""


def remediation_rollouts(
    snapshot: FleetSnapshot,
    remediations: Collection[Remediation],
    actions: Actions,
    now: float,
    *,
    halted: bool,
) -> list[Rollout]:
    """Reboots come first, because one may also heal the node's other GPUs. Then the oldest come first."""
    pending = [(one, one.open_attempt) for one in remediations if one.open_attempt]
    pending.sort(key=lambda pair: (pair[1].step is not Step.REBOOT, pair[1].started_at, pair[0].name))
    rollouts = {}
    for remediation, attempt in pending:
        card = remediation.card
        for found in located(snapshot, snapshot.gpus_at(card.node, [card.slot])):
            # The slot may have a new card before the remediation's status says where its own has gone.
            if attempt.id != attempts.OUTSIDE and not is_another_card(card, found.gpu):
                rollout = _rollout(snapshot, remediation, attempt, found, actions)
                if halted or not is_enabled(snapshot):
                    strategy = replace(rollout.strategy, paused="remediation has stopped")
                    rollout = replace(rollout, strategy=strategy)
                rollouts[rollout.owner] = rollout
    for rollout in _abandoned_reboots(snapshot, rollouts, actions, now):
        rollouts[rollout.owner] = rollout
    return list(rollouts.values())


def _rollout(
    snapshot: FleetSnapshot, remediation: Remediation, attempt: Attempt, found: LocatedGpu, actions: Actions
) -> Rollout:
    node = found.node.name
    address = found.gpu.address
    drain = DrainOptions(_DRAIN_TIMEOUT).allowing(
        snapshot.spec.disruption.pod_deletion, "disruption.podDeletion"
    )
    is_reboot = attempt.step is Step.REBOOT
    # The wait is short once it is certain that the fault is still there.
    has_survived = bool(found.faults) and found.is_known(after_reboot=is_reboot)
    settle = snapshot.spec.health.remediation.settle_seconds
    strategy = RolloutStrategy(gpu_drain=drain, return_timeout=settle if has_survived else _RETURN_TIMEOUT)
    task = NodeTask([address], heals=[address])
    if is_reboot:
        node_drain = replace(drain, timeout_seconds=_NODE_DRAIN_TIMEOUT)
        strategy = replace(strategy, gpu_drain=node_drain, drains_node=True, steps=_REBOOT_STEPS)
        task = NodeTask(pci_addresses(snapshot.gpus(node)), subject=found.node.boot_id, heals=[address])
    elif attempt.step is Step.RESET:
        task = NodeTask(reset_group(snapshot, found), heals=[address])
    elif attempt.step is Step.VALIDATE:
        steps = MaintenanceStep.EVICTING, MaintenanceStep.VALIDATING
        strategy = replace(strategy, cordons=False, steps=steps)
    else:
        strategy = replace(strategy, cordons=False, steps=[MaintenanceStep.EVICTING])

    revision = attempts.revision(attempt)
    # The status may be a moment behind a reboot, which has made this attempt needless.
    is_current = remediation.status.boot_id == found.boot_id and (found.is_from_this_boot or not is_reboot)
    may_start = is_current and bool(task.slots) and not attempts.stored_outcome(remediation, snapshot)
    rollout = Rollout(
        remediation.owner,
        revision,
        found.gpu.vendor,
        strategy,
        {node: task} if may_start or attempts.running(remediation, snapshot) else {},
        partial(actions.reboot if is_reboot else actions.reset, snapshot),
    )
    return replace(rollout, verify_gpu=partial(_stale_report, snapshot)) if is_reboot else rollout


def _stale_report(snapshot: FleetSnapshot, view: PhysicalGpuView, _: ActiveMaintenance) -> str | None:
    is_current = all(found.is_from_this_boot for found in located(snapshot, [view]))
    return None if is_current else "the agent has not reported since the boot"


def _abandoned_reboots(
    snapshot: FleetSnapshot, rollouts: dict[str, Rollout], actions: Actions, now: float
) -> Iterator[Rollout]:
    """A node that is about to go down must stay cordoned, even if its remediation was released or deleted."""
    for node, state in snapshot.states.items():
        active = state.current
        if not (active and active.owner.startswith(OWNER_PREFIX) and active.step is MaintenanceStep.ACTING):
            continue
        rollout = rollouts.get(active.owner)
        is_wanted = rollout and rollout.revision == active.revision
        if active.subject and not is_wanted and not attempts.is_node_overdue(active, snapshot, node, now):
            strategy = RolloutStrategy(steps=[MaintenanceStep.ACTING])
            tasks = {node: NodeTask(active.slots)}
            yield Rollout(
                active.owner,
                active.revision,
                active.vendor,
                strategy,
                tasks,
                partial(actions.reboot, snapshot),
            )
