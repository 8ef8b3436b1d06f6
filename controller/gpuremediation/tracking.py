"""Brings a remediation up to date with what has happened to its GPU. It starts nothing."""

from collections.abc import Iterable

from gpuyard.api.gpuremediation.crd import MAX_LISTED_FAULTS, MAX_MESSAGE, Fault, PreviousRepair, Report
from gpuyard.api.gpuremediation.names import Outcome, State, Step
from gpuyard.api.health import MAX_EVIDENCE, Action
from gpuyard.api.timestamps import parse_timestamp, timestamp
from gpuyard.controller.gpuremediation import attempts
from gpuyard.controller.gpuremediation.cards import REPAIR_ACTIONS, LocatedGpu, identify
from gpuyard.controller.gpuremediation.escalation import RECURRENCE_SECONDS, Need, next_need, signature
from gpuyard.controller.gpuremediation.failed_validations import failed_validation
from gpuyard.controller.gpuremediation.inputs import Inputs, Remediation
from gpuyard.domain.reported_faults import ReportedFault

# A fault that has followed its card ends a moment after the validation that it waited for.
_FAULT_END_SECONDS = 300
_REMOVED = "Removed"


def tracked(remediation: Remediation, found: LocatedGpu | None, inputs: Inputs) -> Remediation | None:
    """Return None if the remediation is no longer needed."""
    if remediation.spec.release not in (None, remediation.status.observed_release):
        return _released(remediation, found, inputs.now)
    if not found or not found.is_selected:
        return _without_gpu(remediation, found, inputs)

    card = identify(inputs.snapshot, found, remediation.card)
    if (card.node, card.slot) != (remediation.card.node, remediation.card.slot):
        remediation = attempts.withdrawn(remediation)
    remediation = remediation.with_status(gpu=card)
    status = remediation.status
    if status.state is State.MARKED and not _is_mark_refuted(found, inputs):
        return remediation.with_status(reason="Reinstalled") if status.reason == _REMOVED else remediation
    if status.state is State.MARKED:
        remediation = remediation.with_status(state=State.WAITING, report=None, sequence=status.sequence + 1)
    elif status.state.has_ended and not _has_new_fault(remediation, found, inputs.now):
        return remediation if found.faults or not _has_expired(remediation, inputs.now) else None
    elif status.state.has_ended or not status.started_at:
        remediation = _started(remediation, found, inputs.now)
    elif found.needs_repair and not status.held and not has_needed_repair(remediation):
        remediation = remediation.with_status(started_at=timestamp(inputs.now))

    before = remediation.open_attempt
    remediation = attempts.judged(_with_faults(remediation, found), found, inputs)
    last = remediation.status.attempts[-1] if before and remediation.status.attempts else None
    if before and last and last.id == before.id:
        if last.outcome is Outcome.PASSED:
            return repaired(remediation, "Validated", "it has passed validation", inputs.now)
        if last.outcome is Outcome.DRAINED and last.step is Step.REPLACE:
            need = next_need(remediation.status, found, inputs)
            if need and need.step is Step.REPLACE:
                return marked(remediation, found, need, inputs.now)
    return remediation


def has_needed_repair(remediation: Remediation) -> bool:
    return any(fault.action in REPAIR_ACTIONS for fault in remediation.status.faults)


def in_state(
    remediation: Remediation, state: State, reason: str, message: str, **fields: object
) -> Remediation:
    return remediation.with_status(state=state, reason=reason, message=message[:MAX_MESSAGE], **fields)


def repaired(remediation: Remediation, reason: str, message: str, now: float) -> Remediation:
    status = remediation.status
    if status.last_repair:
        faults = sorted(set(map(signature, status.faults)))
        repair = PreviousRepair(step=status.last_repair, ended_at=timestamp(now), faults=faults)
        remediation = remediation.with_status(previous_repair=repair)
    return _ended(remediation, State.REPAIRED, reason, message, now)


def marked(remediation: Remediation, found: LocatedGpu, need: Need, now: float) -> Remediation:
    gpu = found.gpu
    report = Report(
        marked_at=timestamp(now),
        cause=need.message[:MAX_MESSAGE],
        gpu=remediation.card,
        product_name=gpu.product_name,
        driver_version=gpu.driver_version,
        firmware=dict(gpu.firmware),
    )
    fields = {"step": Step.REPLACE, "step_id": None, "held": True, "report": report}
    return in_state(attempts.withdrawn(remediation), State.MARKED, need.reason, need.message, **fields)


def _started(remediation: Remediation, found: LocatedGpu, now: float) -> Remediation:
    failure = _new_failure(remediation, found, now)
    return remediation.with_status(
        state=State.WAITING,
        started_at=timestamp(now),
        ended_at=None,
        faults=_listed([failure] if failure else []),
        failed_validation=failure is not None,
        boot_id=found.boot_id,
        sequence=remediation.status.sequence + 1,
    )


def _ended(remediation: Remediation, state: State, reason: str, message: str, now: float) -> Remediation:
    cleared = dict.fromkeys(("step", "step_id", "last_repair", "report"))
    remediation = attempts.withdrawn(remediation).with_status(held=False, failed_validation=False, **cleared)
    return in_state(remediation, state, reason, message, ended_at=timestamp(now))


def _released(remediation: Remediation, found: LocatedGpu | None, now: float) -> Remediation:
    if found:
        remediation = _with_faults(remediation, found)
    remediation = remediation.with_status(observed_release=remediation.spec.release, previous_repair=None)
    return _ended(remediation, State.RELEASED, "Released", "only a new fault starts a remediation again", now)


def _without_gpu(remediation: Remediation, found: LocatedGpu | None, inputs: Inputs) -> Remediation | None:
    """Handle a card that no node has, or that gpuyard does not manage where it is."""
    state = remediation.status.state
    if state is State.MARKED:
        return remediation if found else remediation.with_status(reason=_REMOVED)
    if state.has_ended:
        return None if _has_expired(remediation, inputs.now) else remediation
    node = remediation.card.node
    if found or node not in inputs.snapshot.nodes or inputs.snapshot.has_complete_inventory(node):
        return None
    message = f"the agent on {node} has not listed its GPUs"
    return in_state(remediation, State.WAITING, "WaitingForAgent", message)


def _is_mark_refuted(found: LocatedGpu, inputs: Inputs) -> bool:
    """A workload may be blamed only later, once it has caused the same error on other cards."""
    is_beyond_repair = any(fault.action is Action.REPLACE for fault in found.faults)
    return not is_beyond_repair and found.is_checked and inputs.is_blamed_on_workload(found.view)


def _new_failure(remediation: Remediation, found: LocatedGpu, now: float) -> ReportedFault | None:
    """Return the card's failed validation, unless that came before the end of its last remediation."""
    failure = failed_validation(found, now)
    return failure if failure and int(failure.since) > parse_timestamp(remediation.status.ended_at) else None


def _has_new_fault(remediation: Remediation, found: LocatedGpu, now: float) -> bool:
    status = remediation.status
    if _new_failure(remediation, found, now):
        return True
    if status.state is State.REPAIRED and now - parse_timestamp(status.ended_at) > _FAULT_END_SECONDS:
        return bool(found.faults)
    known = {
        fault.id
        for fault in status.faults
        if status.state is State.RELEASED or fault.action == Action.VALIDATE
    }
    return any(fault.id not in known for fault in found.faults)


def _has_expired(remediation: Remediation, now: float) -> bool:
    return now - parse_timestamp(remediation.status.ended_at) > RECURRENCE_SECONDS


def _with_faults(remediation: Remediation, found: LocatedGpu) -> Remediation:
    """List the present faults, and then those that have ended."""
    present = set(map(signature, found.faults))
    ended = [fault for fault in remediation.status.faults if signature(fault) not in present]
    return remediation.with_status(faults=[*_listed(found.faults), *ended][:MAX_LISTED_FAULTS])


def _listed(faults: Iterable[ReportedFault]) -> list[Fault]:
    return [
        Fault(
            id=fault.id,
            kind=fault.kind,
            xid=fault.xid,
            action=fault.action.value,
            message=fault.message[:MAX_MESSAGE],
            evidence=fault.evidence[:MAX_EVIDENCE] or None,
            since=timestamp(fault.since),
        )
        for fault in faults
    ]
