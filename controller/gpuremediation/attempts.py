"""Begins and ends a remediation's attempts, and judges what each has shown about its GPU."""

from itertools import takewhile

from gpuyard.api.gpuremediation.crd import MAX_ATTEMPTS, MAX_MESSAGE, Attempt
from gpuyard.api.gpuremediation.names import Outcome, Step
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.api.timestamps import parse_timestamp, timestamp
from gpuyard.controller.gpuremediation.cards import REPAIR_ACTIONS, LocatedGpu
from gpuyard.controller.gpuremediation.inputs import Inputs, Remediation
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.validation_run import last_validation
from gpuyard.domain.digest import digest
from gpuyard.domain.node_annotations import ActiveMaintenance, MaintenanceOutcome
from gpuyard.vendors.maintenance_lookup import reset_providers

OUTSIDE = "outside"
"""The ID of a reboot that a person, or the remediation of another GPU, has made."""
NODE_RETURN_SECONDS = 1800

_UNPREPARE_SECONDS = 60
_REPAIRS = (Step.RESET, Step.REBOOT)


def revision(attempt: Attempt) -> str:
    """Return the revision of the maintenance that carries the attempt out."""
    return digest(attempt.id, attempt.started_at)


def running(remediation: Remediation, snapshot: FleetSnapshot) -> ActiveMaintenance | None:
    """Return the maintenance that carries out the open attempt, if it has started."""
    attempt = remediation.open_attempt
    active = snapshot.active(remediation.card.node, remediation.owner)
    return active if attempt and active and active.revision == revision(attempt) else None


def stored_outcome(remediation: Remediation, snapshot: FleetSnapshot) -> MaintenanceOutcome | None:
    """Return how the open attempt's maintenance has ended, if it has."""
    attempt = remediation.open_attempt
    return (
        snapshot.state(remediation.card.node).outcome(remediation.owner, revision(attempt))
        if attempt
        else None
    )


def is_committed(active: ActiveMaintenance | None) -> bool:
    """An attempt can be called off only while it drains."""
    return active is not None and active.step.reached(MaintenanceStep.RELEASING)


def is_node_overdue(active: ActiveMaintenance | None, snapshot: FleetSnapshot, node: str, now: float) -> bool:
    """Return whether the node has gone down for a reboot, and should have been back by now."""
    if not (active and active.subject and active.step is MaintenanceStep.ACTING):
        return False
    return not snapshot.nodes[node].ready and now - active.since > NODE_RETURN_SECONDS


def begun(remediation: Remediation, attempt_id: str, step: Step, now: float) -> Remediation:
    attempt = remediation.open_attempt
    if attempt and attempt.id == attempt_id:
        return remediation
    attempts = [
        *withdrawn(remediation).status.attempts,
        Attempt(id=attempt_id, step=step, started_at=timestamp(now)),
    ]
    return remediation.with_status(attempts=attempts[-MAX_ATTEMPTS:])


def withdrawn(remediation: Remediation) -> Remediation:
    """Drop the open attempt, which calls its maintenance off."""
    if not remediation.open_attempt:
        return remediation
    return remediation.with_status(attempts=remediation.status.attempts[:-1])


def recent(remediation: Remediation) -> list[Attempt]:
    """Return the attempts that have ended since the present trouble began."""
    start = parse_timestamp(remediation.status.started_at)
    return [
        one for one in remediation.status.attempts if one.outcome and parse_timestamp(one.started_at) >= start
    ]


def fruitless(remediation: Remediation, step: Step) -> list[Attempt]:
    """Return the latest run of attempts at `step` that showed nothing, newest first."""
    nothing = (Outcome.NOT_RUN, Outcome.NOT_VALIDATED) if step is Step.VALIDATE else (Outcome.NOT_RUN,)
    return list(
        takewhile(lambda one: one.step is step and one.outcome in nothing, reversed(recent(remediation)))
    )


def judged(remediation: Remediation, found: LocatedGpu, inputs: Inputs) -> Remediation:
    """End the open attempt if its result is in, and count a reboot that somebody else has made."""
    attempt = remediation.open_attempt
    has_acted = False
    if attempt and attempt.id != OUTSIDE:
        outcome = stored_outcome(remediation, inputs.snapshot)
        active = running(remediation, inputs.snapshot)
        if outcome and _has_validation_pod(outcome, found, inputs):
            return remediation
        if outcome:
            remediation = _after_maintenance(remediation, attempt, outcome, found, inputs.now)
            has_acted = bool(outcome.step and outcome.step.reached(MaintenanceStep.RETURNING))
        elif is_committed(active) or (active and attempt.step is Step.REBOOT):
            return remediation

    status = remediation.status
    if status.boot_id != found.boot_id:
        remediation = remediation.with_status(boot_id=found.boot_id)
        # Unless the GPU was held, a tenant may have caused its fault anew since the boot.
        if status.held and status.step in (*_REPAIRS, Step.DRAIN) and not has_acted:
            remediation = begun(withdrawn(remediation), OUTSIDE, Step.REBOOT, inputs.now)
    attempt = remediation.open_attempt
    if attempt and attempt.id == OUTSIDE and found.is_known(after_reboot=True):
        return _after_outside_reboot(remediation, attempt, found, inputs)
    return remediation


def _has_validation_pod(outcome: MaintenanceOutcome, found: LocatedGpu, inputs: Inputs) -> bool:
    """A pod that got the GPU before the validation's claim is unprepared would start a minute late."""
    record = last_validation(found.node)
    is_recent = record.token == outcome.validation and inputs.now - record.time < _UNPREPARE_SECONDS
    return is_recent and inputs.snapshot.is_in_use(found.view)


def _after_maintenance(
    remediation: Remediation, attempt: Attempt, outcome: MaintenanceOutcome, found: LocatedGpu, now: float
) -> Remediation:
    step = attempt.step
    if step in (Step.DRAIN, Step.REPLACE):
        return _ended(
            remediation, Outcome.NOT_RUN if outcome.failure else Outcome.DRAINED, outcome.failure, now
        )
    if not (outcome.step and outcome.step.reached(MaintenanceStep.RETURNING)):
        provider = reset_providers().get(found.gpu.vendor)
        has_run = step is Step.RESET and outcome.step is MaintenanceStep.ACTING
        if has_run and provider and provider.is_beyond_reset(outcome.failure or ""):
            return _ended(
                remediation.with_status(last_repair=step), Outcome.FAULT_REMAINED, outcome.failure, now
            )
        return _ended(remediation, Outcome.NOT_RUN, outcome.failure, now)

    if step in _REPAIRS:
        remediation = remediation.with_status(last_repair=step, failed_validation=False)
    if found.needs_repair and found.is_known(after_reboot=step is Step.REBOOT):
        return _ended(remediation, Outcome.FAULT_REMAINED, _remaining_fault(found), now)
    # Only this GPU's own result counts, because the maintenance also fails for the node's other GPUs.
    record = last_validation(found.node)
    address = found.gpu.address
    if record.token != outcome.validation:
        return _ended(
            remediation, Outcome.NOT_VALIDATED, outcome.failure or "its result was overwritten", now
        )
    detail = next((gpu.message for gpu in record.gpus if gpu.address == address), outcome.failure)
    if address in record.failed_gpus:
        return _ended(remediation.with_status(failed_validation=True), Outcome.VALIDATION_FAILED, detail, now)
    if address in record.passed_gpus:
        return _ended(remediation, Outcome.PASSED, None, now)
    return _ended(remediation, Outcome.NOT_VALIDATED, detail or "the validation did not test it", now)


def _after_outside_reboot(
    remediation: Remediation, attempt: Attempt, found: LocatedGpu, inputs: Inputs
) -> Remediation:
    if not found.needs_repair:
        # If the fault comes back, a GPU that only needed a reset has not used up its reboot.
        needed = Step.RESET if remediation.status.step is Step.RESET else Step.REBOOT
        healed = remediation.with_status(last_repair=needed, failed_validation=False)
        return _ended(
            healed, Outcome.NOT_VALIDATED, "the node has rebooted, and the fault has gone", inputs.now
        )
    if inputs.now - parse_timestamp(attempt.started_at) < inputs.settings.settle_seconds:
        return remediation
    survived = remediation.with_status(last_repair=Step.REBOOT, failed_validation=False)
    return _ended(survived, Outcome.FAULT_REMAINED, _remaining_fault(found), inputs.now)


def _remaining_fault(found: LocatedGpu) -> str:
    return next(fault.message for fault in found.faults if fault.action in REPAIR_ACTIONS)


def _ended(remediation: Remediation, outcome: Outcome, message: str | None, now: float) -> Remediation:
    *earlier, attempt = remediation.status.attempts
    result = {"outcome": outcome, "message": message and message[:MAX_MESSAGE], "ended_at": timestamp(now)}
    return remediation.with_status(
        attempts=[*earlier, attempt.model_copy(update=result)], sequence=remediation.status.sequence + 1
    )
