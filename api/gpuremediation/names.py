"""The names and status values of a GPURemediation, and what remediation puts on other objects."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from gpuyard.api.names import DOMAIN

KIND = "GPURemediation"
PLURAL = "gpuremediations"

CONDITION = "RemediationReady"
"""The ClusterPolicy has this condition unless the mode is `off`."""
BREAKER_OPEN = "CircuitBreakerOpen"
REPLACEMENT_CONDITION = "GPUReplacementRequired"
"""A Node has this condition only while remediation has given up on it, or on one of its GPUs."""
BREAKER_ANNOTATION = f"{DOMAIN}/remediation-circuit-breaker"
"""The controller keeps the circuit breaker's state in this annotation of the ClusterPolicy."""
RESUME_ANNOTATION = f"{DOMAIN}/resume-remediation"
"""Putting this on the ClusterPolicy closes the circuit breaker. The controller then removes it."""


class Step(StrEnum):
    """The most drastic step comes last."""

    VALIDATE = "Validate"
    DRAIN = "Drain"
    RESET = "Reset"
    REBOOT = "Reboot"
    REPLACE = "Replace"


class State(StrEnum):
    WAITING = "Waiting"
    WAITING_FOR_APPROVAL = "WaitingForApproval"
    IN_PROGRESS = "InProgress"
    NEEDS_ATTENTION = "NeedsAttention"
    MARKED = "MarkedForReplacement"
    REPAIRED = "Repaired"
    RELEASED = "Released"

    @property
    def has_ended(self) -> bool:
        return self in (State.REPAIRED, State.RELEASED)


class Outcome(StrEnum):
    PASSED = "Passed"
    DRAINED = "Drained"
    FAULT_REMAINED = "FaultRemained"
    VALIDATION_FAILED = "ValidationFailed"
    NOT_VALIDATED = "NotValidated"
    """The step ran, but no validation has said whether the GPU works."""
    NOT_RUN = "NotRun"
    """The step could not be carried out, which says nothing about the GPU."""


def owning_remediation(cordon: Mapping[str, Any]) -> str | None:
    """Return the name of the GPURemediation whose hold this GPUCordon is, or None if a person made it."""
    owners = cordon["metadata"].get("ownerReferences", ())
    return next((owner["name"] for owner in owners if owner["kind"] == KIND), None)
