"""Chooses the step that a GPU needs, from its faults and from what has been tried."""

from typing import NamedTuple

from gpuyard.api.gpuremediation.crd import Fault, RemediationStatus
from gpuyard.api.gpuremediation.names import Step
from gpuyard.api.health import Action, FaultKind
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.controller.gpuremediation.cards import REPAIR_ACTIONS, LocatedGpu, reset_group
from gpuyard.controller.gpuremediation.inputs import Inputs
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.reported_faults import ReportedFault

RECURRENCE_SECONDS = 86400
"""A fault that is back within this time shows that its repair did not last."""

_STEP_AFTER: dict[Step | None, Step] = {None: Step.RESET, Step.RESET: Step.REBOOT, Step.REBOOT: Step.REPLACE}
# These show on a GPU, but come from a switch or a network card, so another GPU would have them too.
_NOT_OF_THE_CARD = (
    FaultKind.SXID,
    FaultKind.FABRIC_UNHEALTHY,
    FaultKind.FABRIC_DEGRADED,
    FaultKind.RDMA_PORT_DOWN,
    FaultKind.RDMA_PORT_DEGRADED,
)


class Need(NamedTuple):
    step: Step | None
    """None if only a person can help."""
    reason: str
    message: str


def signature(fault: Fault | ReportedFault) -> str:
    """Return what two occurrences of one fault have in common."""
    return f"{fault.kind} {fault.xid}" if fault.xid else fault.kind


def next_need(status: RemediationStatus, found: LocatedGpu, inputs: Inputs) -> Need | None:
    """Return None for a GPU that has no fault and is not held."""
    by_action = {fault.action: fault for fault in reversed(found.faults)}
    if fault := by_action.get(Action.REPLACE):
        return Need(Step.REPLACE, "BeyondRepair", fault.message)
    if fault := by_action.get(Action.REFLASH):
        return Need(None, "ReflashRequired", f"{fault.message}; a GPURecoveryPlan can flash its firmware")
    if found.needs_repair or status.failed_validation:
        return _repair(status, found, inputs)
    if fault := next((fault for fault in found.faults if fault.action is not Action.VALIDATE), None):
        return Need(None, "InspectionRequired", f"{fault.message}; no reset or reboot repairs that")
    if found.faults or status.held:
        return Need(Step.VALIDATE, "NotValidated", "it has to pass a validation before it returns to service")
    return None


def _repair(status: RemediationStatus, found: LocatedGpu, inputs: Inputs) -> Need:
    faults = [fault for fault in found.faults if fault.action in REPAIR_ACTIONS]
    is_blamed = inputs.is_blamed_on_workload(found.view)
    problem = faults[0].message if faults else "it failed its validation"
    tried = status.last_repair
    previous = status.previous_repair
    if tried:
        problem = f"after a {tried.lower()}: {problem}"
    elif previous and not is_blamed and _has_recurred(status, faults):
        tried = previous.step
        problem = f"back soon after a {tried.lower()}: {problem}"

    step = _STEP_AFTER.get(tried, Step.REPLACE)
    needs_reboot = any(fault.action is Action.REBOOT for fault in faults)
    if step is Step.RESET and (needs_reboot or not reset_group(inputs.snapshot, found)):
        step = Step.REBOOT
    if step is not Step.REPLACE:
        return Need(step, "Faulty", problem)
    if is_blamed:
        return Need(None, "WorkloadBlamed", f"{problem}; a workload is blamed, so the card is not marked")
    is_driver_hung = found.view.reason(ConditionType.DRIVER_READY) == UnavailableReason.DRIVER_HUNG
    if is_driver_hung or (faults and all(fault.kind in _NOT_OF_THE_CARD for fault in faults)):
        return Need(None, "InspectionRequired", f"{problem}; the cause is not known to be in this card")
    return Need(Step.REPLACE, "RepairsFailed", problem)


def _has_recurred(status: RemediationStatus, faults: list[ReportedFault]) -> bool:
    previous = status.previous_repair
    if (
        not previous
        or parse_timestamp(status.started_at) - parse_timestamp(previous.ended_at) > RECURRENCE_SECONDS
    ):
        return False
    return any(signature(fault) in previous.faults for fault in faults)
