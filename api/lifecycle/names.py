"""The marks that maintenance and validation leave on a Node."""

import hashlib
import json
from collections.abc import Mapping
from enum import StrEnum

from gpuyard.api.attributes import DOMAIN

RECORD_ANNOTATION = f"{DOMAIN}/maintenance"
VALIDATION_ANNOTATION = f"{DOMAIN}/validation"
VALIDATE_ANNOTATION = f"{DOMAIN}/validate"
"""Any new value asks for a run."""
RETRY_ANNOTATION = f"{DOMAIN}/retry"
"""On a GPUDriver. Any new value starts its failed nodes over."""
DRIVER_LABEL = f"{DOMAIN}/driver"
LOADING_LABEL = f"{DOMAIN}/driver-loading"
"""Its value is the vendor."""
UNVALIDATED_TAINT = f"{DOMAIN}/unvalidated"
MAINTENANCE_CONDITION, VALIDATED_CONDITION = "GPUMaintenance", "GPUValidated"


class Step(StrEnum):
    """In this order."""

    WAITING_FOR_JOBS = "WaitingForJobs"
    EVICTING = "Evicting"
    DRAINING = "Draining"
    RELEASING = "Releasing"
    ACTING = "Acting"
    RETURNING = "Returning"
    VALIDATING = "Validating"

    def reached(self, other: "Step") -> bool:
        return list(Step).index(self) >= list(Step).index(other)


class Restraint(StrEnum):
    """What a node's agent is asked to do with one vendor's GPUs."""

    WITHHELD = "withheld"
    """Offer none."""
    RELEASED = "released"
    """Let go of the driver as well."""


def restraint_label(vendor: str) -> str:
    return f"{DOMAIN}/maintenance.{vendor}"


def restraint(labels: Mapping[str, str], vendor: str) -> Restraint | None:
    if labels.get(LOADING_LABEL) == vendor:
        return Restraint.RELEASED
    return next((own for own in Restraint if own == labels.get(restraint_label(vendor))), None)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]
