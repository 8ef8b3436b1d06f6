"""The labels, annotations, taint and conditions that maintenance and validation put on a Node."""

from collections.abc import Mapping
from enum import StrEnum

from gpuyard.api.names import DOMAIN

MAINTENANCE_ANNOTATION = f"{DOMAIN}/maintenance"
"""Holds the node's current maintenance and the outcomes of earlier ones."""
VALIDATION_ANNOTATION = f"{DOMAIN}/validation"
"""Holds the result of the node's last validation."""
VALIDATE_ANNOTATION = f"{DOMAIN}/validate"
"""Setting any new value requests a validation of the node."""
RETRY_ANNOTATION = f"{DOMAIN}/retry"
"""Setting any new value on a GPUDriver restarts the upgrade of its failed nodes."""
DRIVER_LABEL = f"{DOMAIN}/driver"
"""Selects the DaemonSet that runs the node's driver."""
HANDED_OVER = "gpuyard"
"""As the value of a vendor's label for its driver, this takes its operator's driver off and allows ours."""
DRIVER_LOADING_LABEL = f"{DOMAIN}/driver-loading"
"""Names the vendor whose driver is being loaded or unloaded on the node."""
UNVALIDATED_TAINT = f"{DOMAIN}/unvalidated"
MIGRATING_TAINT = f"{DOMAIN}/migrating"
"""`kubectl gpu migrate` uses this in place of a cordon, which could not be told from a person's."""
MAINTENANCE_CONDITION = "GPUMaintenance"
VALIDATED_CONDITION = "GPUValidated"


class MaintenanceStep(StrEnum):
    """The steps of a node's maintenance, in the order in which they run."""

    WAITING_FOR_JOBS = "WaitingForJobs"
    EVICTING = "Evicting"
    DRAINING = "Draining"
    RELEASING = "Releasing"
    ACTING = "Acting"
    RETURNING = "Returning"
    VALIDATING = "Validating"

    def reached(self, other: "MaintenanceStep") -> bool:
        """Return whether this step is `other` or comes after it."""
        steps = list(MaintenanceStep)
        return steps.index(self) >= steps.index(other)


class AgentMaintenanceMode(StrEnum):
    """What a node's agent is asked to do with one vendor's GPUs."""

    WITHHELD = "withheld"
    """Stop advertising the GPUs."""
    RELEASED = "released"
    """Stop advertising the GPUs, and close the driver so that it can be unloaded."""


def maintenance_mode_label(vendor: str) -> str:
    return f"{DOMAIN}/maintenance.{vendor}"


def agent_maintenance_mode(labels: Mapping[str, str], vendor: str) -> AgentMaintenanceMode | None:
    """Return the mode that a Node's labels ask for, or None if the vendor's GPUs are in service."""
    if labels.get(DRIVER_LOADING_LABEL) == vendor:
        return AgentMaintenanceMode.RELEASED
    value = labels.get(maintenance_mode_label(vendor))
    return next((mode for mode in AgentMaintenanceMode if mode == value), None)
