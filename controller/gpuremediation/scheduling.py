"""Decides whether a remediation's next step may start, and otherwise says what it waits for."""

from typing import NamedTuple

from gpuyard.api.clusterpolicy.remediation import RemediationMode
from gpuyard.api.gpuremediation.names import BREAKER_OPEN, Outcome, State, Step
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.api.timestamps import parse_timestamp, timestamp
from gpuyard.controller.gpuremediation import attempts
from gpuyard.controller.gpuremediation.cards import LocatedGpu
from gpuyard.controller.gpuremediation.escalation import Need, next_need
from gpuyard.controller.gpuremediation.holds import is_hold_in_effect
from gpuyard.controller.gpuremediation.inputs import Inputs, Remediation
from gpuyard.controller.gpuremediation.tracking import in_state, marked, repaired
from gpuyard.controller.maintenance.recovery_plans import recovering_plan
from gpuyard.domain.cordon import cordon_targets
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.node_annotations import ActiveMaintenance

NODE_DID_NOT_RETURN = "NodeDidNotReturn"

_FIRST_RETRY_SECONDS = 300
_RETRY_FACTOR = 4
_LONGEST_RETRY_SECONDS = 86400
_TRIES_BEFORE_ATTENTION = 2


class _Obstacle(NamedTuple):
    state: State
    reason: str
    message: str


def scheduled(remediation: Remediation, found: LocatedGpu, inputs: Inputs, *, halted: bool) -> Remediation:
    """`halted` says whether the circuit breaker is open."""
    status = remediation.status
    if status.state.has_ended or status.state is State.MARKED:
        return remediation
    attempt = remediation.open_attempt
    active = attempts.running(remediation, inputs.snapshot)
    if attempt and attempt.id == attempts.OUTSIDE:
        message = "the node has rebooted, and the fault has some time to end"
        return in_state(remediation, State.IN_PROGRESS, "Rebooted", message, step_id=None)
    if active and attempts.is_committed(active):
        return in_progress(remediation, active, inputs)
    if attempts.stored_outcome(remediation, inputs.snapshot):
        return in_state(
            remediation, State.IN_PROGRESS, "Validating", "the validation's pod still has the GPU"
        )
    if _is_health_unknown(remediation, found):
        message = "the agent cannot check the GPU now, because its driver is not up"
        return _blocked(remediation, _Obstacle(State.WAITING, "WaitingForDriver", message))

    need = next_need(status, found, inputs)
    is_in_use = inputs.snapshot.is_in_use(found.view)
    # A fault that has ended by itself is no reason to evict a pod, or to keep a GPU out until a person comes.
    is_untouched = not (found.faults or status.last_repair or status.failed_validation)
    if not need or (is_untouched and (is_in_use or halted)):
        return repaired(remediation, "FaultEnded", "its fault has ended without a repair", inputs.now)
    if plan := recovering_plan(inputs.recovery_plans, found.view):
        message = f"the GPURecoveryPlan {plan} covers it; see `kubectl gpu recovery list`"
        return _blocked(
            remediation, _Obstacle(State.WAITING, "RecoveryPlan", message), step=None, step_id=None
        )
    if not need.step:
        obstacle = _Obstacle(State.NEEDS_ATTENTION, need.reason, need.message)
        return _blocked(remediation, obstacle, step=None, step_id=None)
    return _with_step(remediation, found, need, need.step, inputs, halted=halted)


def in_progress(remediation: Remediation, active: ActiveMaintenance, inputs: Inputs) -> Remediation:
    if attempts.is_node_overdue(active, inputs.snapshot, remediation.card.node, inputs.now):
        message = "the node has not come back from its reboot, and stays in the disruption budget"
        return in_state(remediation, State.NEEDS_ATTENTION, NODE_DID_NOT_RETURN, message)
    return in_state(
        remediation, State.IN_PROGRESS, active.step.value, active.blocker or "the step has started"
    )


def _with_step(
    remediation: Remediation, found: LocatedGpu, need: Need, step: Step, inputs: Inputs, *, halted: bool
) -> Remediation:
    is_drained = any(attempt.outcome is Outcome.DRAINED for attempt in attempts.recent(remediation))
    has_pods = inputs.snapshot.is_in_use(found.view)
    lacks_reboot = step is Step.REBOOT and not inputs.settings.allow_reboot
    attempt = remediation.open_attempt
    active = attempts.running(remediation, inputs.snapshot)
    is_draining = bool(attempt and active and attempt.step in (Step.DRAIN, Step.REPLACE))
    if lacks_reboot and not is_drained and (has_pods or is_draining):
        step = Step.DRAIN
    step_id = f"{step.lower()}-{remediation.status.sequence}"
    remediation = remediation.with_status(step=step, step_id=step_id)
    if attempt and active and attempt.id == step_id and not (lacks_reboot and step is Step.REBOOT):
        return in_progress(remediation, active, inputs)

    is_approved = remediation.spec.approved == step_id
    cordon = None if is_approved else _cordon_of_a_person(found, inputs)
    needs_approval = inputs.settings.mode is RemediationMode.APPROVE and not is_approved
    needs_approval &= step is not Step.VALIDATE or has_pods
    # A hold takes the whole GPU, whose other partitions can serve until the step is allowed.
    is_partial = bool(found.faults) and all(fault.device for fault in found.faults)
    if not (halted or cordon or (is_partial and needs_approval)):
        remediation = remediation.with_status(held=True)

    if lacks_reboot and step is Step.REBOOT:
        message = f"{need.message}; reboot {found.node.name}, or set health.remediation.allowReboot"
        return _blocked(
            remediation, _Obstacle(State.NEEDS_ATTENTION, "RebootRequired", message), step_id=None
        )
    obstacle = (
        _halt(inputs, halted=halted)
        or cordon
        or (_Obstacle(State.WAITING_FOR_APPROVAL, need.reason, need.message) if needs_approval else None)
        or (
            None
            if is_approved
            else _retry_delay(remediation, step, inputs) or _node_cordon(step, found, inputs)
        )
        or _agent_delay(remediation, step, found, inputs)
    )
    if obstacle:
        return _blocked(remediation, obstacle)
    if step is Step.REPLACE and not has_pods:
        return marked(remediation, found, need, inputs.now)
    reason = inputs.wait_reasons.get((remediation.owner, found.node.name))
    remediation = attempts.begun(remediation, step_id, step, inputs.now)
    return in_state(remediation, State.WAITING, "Queued", reason or need.message)


def _blocked(remediation: Remediation, obstacle: _Obstacle, **fields: object) -> Remediation:
    return in_state(
        attempts.withdrawn(remediation), obstacle.state, obstacle.reason, obstacle.message, **fields
    )


def _is_health_unknown(remediation: Remediation, found: LocatedGpu) -> bool:
    """A fault justifies a first step even if the driver is down, but it does not show that a step failed."""
    last_repair = remediation.status.last_repair
    if last_repair:
        return not found.is_known(after_reboot=last_repair is Step.REBOOT)
    is_released = found.view.reason(ConditionType.DRIVER_READY) == UnavailableReason.RELEASED
    return is_released or not (found.is_checked or found.needs_repair)


def _halt(inputs: Inputs, *, halted: bool) -> _Obstacle | None:
    if halted:
        message = "too many nodes have failed at once; `kubectl gpu remediation resume` goes on"
        return _Obstacle(State.WAITING, BREAKER_OPEN, message)
    if inputs.snapshot.spec.disruption.paused:
        return _Obstacle(State.WAITING, "Paused", "all maintenance is paused")
    return None


def _cordon_of_a_person(found: LocatedGpu, inputs: Inputs) -> _Obstacle | None:
    for target in cordon_targets(found.node.name, found.gpu):
        if name := inputs.other_cordons.get(target):
            message = f"somebody has made the GPUCordon {name}; delete that, or approve the step"
            return _Obstacle(State.WAITING_FOR_APPROVAL, "Cordoned", message)
    return None


def _node_cordon(step: Step, found: LocatedGpu, inputs: Inputs) -> _Obstacle | None:
    """Whoever has cordoned a node may be working on it, and would not expect a reboot."""
    current = inputs.snapshot.state(found.node.name).current
    if step is not Step.REBOOT or not found.node.unschedulable or (current and current.cordoned):
        return None
    message = f"somebody has cordoned {found.node.name}; uncordon it, or approve its reboot"
    return _Obstacle(State.WAITING_FOR_APPROVAL, "NodeCordoned", message)


def _retry_delay(remediation: Remediation, step: Step, inputs: Inputs) -> _Obstacle | None:
    """Each try takes the node out of service, so a step that cannot run is tried ever more rarely."""
    tries = attempts.fruitless(remediation, step)
    if not tries:
        return None
    delay = min(_FIRST_RETRY_SECONDS * _RETRY_FACTOR ** (len(tries) - 1), _LONGEST_RETRY_SECONDS)
    due = parse_timestamp(tries[0].ended_at) + delay
    if inputs.now >= due:
        return None
    state = State.NEEDS_ATTENTION if len(tries) >= _TRIES_BEFORE_ATTENTION else State.WAITING
    retry = f"it is tried again at {timestamp(due)}, or when you approve it"
    if step is Step.VALIDATE:
        held = "the GPU could not be validated, so it stays held until it passes or you release it"
        return _Obstacle(state, "NotValidated", f"{held}; {retry}: {tries[0].message}")
    return _Obstacle(state, "StepNotRun", f"the step could not run; {retry}: {tries[0].message}")


def _agent_delay(remediation: Remediation, step: Step, found: LocatedGpu, inputs: Inputs) -> _Obstacle | None:
    # Marking an idle card needs nothing of its node, which may be down.
    if step is Step.REPLACE and not inputs.snapshot.is_in_use(found.view):
        return None
    if not is_hold_in_effect(remediation, found, inputs):
        return _Obstacle(
            State.WAITING, "WaitingForAgent", "the agent has not taken the GPU out of service yet"
        )
    if step is Step.REBOOT and not found.is_from_this_boot:
        return _Obstacle(State.WAITING, "WaitingForAgent", "the agent has not reported since the node's boot")
    return None
