"""The marks that maintenance and validation leave on a Node."""

from collections.abc import Mapping
from enum import StrEnum

from gpuyard.api.names import DOMAIN

MAINTENANCE_ANNOTATION = f"{DOMAIN}/maintenance"
VALIDATION_ANNOTATION = f"{DOMAIN}/validation"
VALIDATE_ANNOTATION = f"{DOMAIN}/validate"
"""Any new value asks for a run."""
RETRY_ANNOTATION = f"{DOMAIN}/retry"
"""On a GPUDriver. Any new value starts its failed nodes over."""
DRIVER_LABEL = f"{DOMAIN}/driver"
DRIVER_LOADING_LABEL = f"{DOMAIN}/driver-loading"
"""Its value is the vendor."""
UNVALIDATED_TAINT = f"{DOMAIN}/unvalidated"
MAINTENANCE_CONDITION, VALIDATED_CONDITION = "GPUMaintenance", "GPUValidated"


class MaintenanceStep(StrEnum):
    """In this order."""

    WAITING_FOR_JOBS = "WaitingForJobs"
    EVICTING = "Evicting"
    DRAINING = "Draining"
    RELEASING = "Releasing"
    ACTING = "Acting"
    RETURNING = "Returning"
    VALIDATING = "Validating"

    def reached(self, other: "MaintenanceStep") -> bool:
        return list(MaintenanceStep).index(self) >= list(MaintenanceStep).index(other)


class AgentMaintenanceMode(StrEnum):
    """What a node's agent is asked to do with one vendor's GPUs."""

    WITHHELD = "withheld"
    """Offer none."""
    RELEASED = "released"
    """Let go of the driver as well."""


def maintenance_mode_label(vendor: str) -> str:
    return f"{DOMAIN}/maintenance.{vendor}"


def agent_maintenance_mode(labels: Mapping[str, str], vendor: str) -> AgentMaintenanceMode | None:
    if labels.get(DRIVER_LOADING_LABEL) == vendor:
        return AgentMaintenanceMode.RELEASED
    return next(
        (own for own in AgentMaintenanceMode if own == labels.get(maintenance_mode_label(vendor))), None
    )
