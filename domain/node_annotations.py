"""The formats of the two annotations in which a Node keeps its maintenance and its last validation."""

import operator
from functools import lru_cache
from typing import Literal

from pydantic import Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.fields import Model
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.domain.validation_stages import GpuValidation, ValidationStage


class ActiveMaintenance(Model):
    """The maintenance that a node is in."""

    owner: str
    """The work that it belongs to, such as `driver/<pool>`."""
    revision: str
    """The revision of that work. A new revision starts the node over."""
    vendor: str
    """The vendor whose GPUs are taken out of service. It is empty if none are."""
    step: MaintenanceStep
    started: float
    """When the maintenance began."""
    since: float
    """When the step began."""
    blocker: str = ""
    """What the step waits for, or why it failed."""
    failed: bool = False
    retry: str = ""
    """The owner's retry annotation as it was then. A new value starts a failed node over."""
    cordoned: bool = False
    """Whether gpuyard cordoned the node. It lifts only a cordon that it set."""
    taint: str | None = None
    """The key of the taint that gpuyard added, and so has to remove."""
    subject: str = ""
    """What the action is to replace, such as the UID of the old driver pod."""
    slots: list[str] = Field([])
    """The PCI addresses of the GPUs whose pods have to go."""
    expected: list[str] = Field([])
    """The PCI addresses of the GPUs that must work afterwards."""
    heals: list[str] = Field([], exclude_if=operator.not_)
    """Those of `expected` that the work is to heal. They are validated even while they are out of service."""


class MaintenanceOutcome(Model):
    """How a node's maintenance ended."""

    revision: str
    failure: str | None = None
    proven: bool = False
    """Whether validation passed. It is false if validation had nothing to test."""
    step: MaintenanceStep | None = None
    """The step in which it ended."""
    validation: str | None = None
    """The token of its validation, if it got that far."""


class MaintenanceState(Model):
    version: Literal[1] = 1
    current: ActiveMaintenance | None = None
    done: dict[str, MaintenanceOutcome] = Field({})
    """The last outcome of each owner's work."""

    def outcome(self, owner: str, revision: str) -> MaintenanceOutcome | None:
        outcome = self.done.get(owner)
        return outcome if outcome and outcome.revision == revision else None


class ValidationRecord(Model):
    version: Literal[1] = 1
    token: str = ""
    """Identifies the run, so that whoever started it can recognize its result."""
    request: str = ""
    """The value of the annotation that requests a validation, as it was at the end of the run."""
    hardware: str = ""
    """A digest of the boot, the drivers and the GPUs that were tested."""
    time: float = 0
    stages: list[ValidationStage] = Field([], max_length=64)
    passed: str = ""
    """The `hardware` that last passed. It is empty if a run has failed since."""
    passed_gpus: list[str] = Field([], exclude_if=operator.not_)
    """The PCI addresses of the GPUs that this run has tested, and that passed."""
    failed_gpus: list[str] = Field([], exclude_if=operator.not_)
    """The PCI addresses of the GPUs that failed this run through a fault of their own."""
    gpus: list[GpuValidation] = Field([], exclude_if=operator.not_)
    """The results of the GPUs that were to be tested alone."""


def to_annotation(model: Model) -> str:
    return model.model_dump_json(by_alias=True, exclude_none=True)


@lru_cache(maxsize=4096)
def parse_maintenance_state(annotation: str | None) -> MaintenanceState:
    try:
        return MaintenanceState.model_validate_json(annotation or "{}")
    except ValidationError:
        raise GpuyardError(
            f"the node's annotation {MAINTENANCE_ANNOTATION} is not a record of version 1; "
            "remove the annotation, and uncordon the node if it is cordoned"
        ) from None


def readable_maintenance_state(annotation: str | None) -> MaintenanceState | None:
    """Return None for a missing or unreadable annotation. Maintenance reports it when it needs the node."""
    if not annotation:
        return None
    try:
        return parse_maintenance_state(annotation)
    except GpuyardError:
        return None


@lru_cache(maxsize=4096)
def parse_validation(annotation: str | None) -> ValidationRecord:
    """An annotation that cannot be read counts as no validation, so the node is validated again."""
    try:
        return ValidationRecord.model_validate_json(annotation or "{}")
    except ValidationError:
        return ValidationRecord()


def parse_termination_message(message: str) -> list[ValidationStage]:
    """Return the stages that a validation pod reported, or none if its message is something else."""
    return parse_validation(f'{{"stages": {message}}}').stages
