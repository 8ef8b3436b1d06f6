"""The two annotations in which a Node keeps its maintenance and its last validation."""

from functools import lru_cache
from typing import Literal

from pydantic import Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.fields import Model
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.domain.validation_stages import ValidationStage


class ActiveMaintenance(Model):
    owner: str
    """As `driver/<pool>`."""
    revision: str
    vendor: str
    step: MaintenanceStep
    started: float
    since: float
    """When the step began."""
    blocker: str = ""
    failed: bool = False
    retry: str = ""
    cordoned: bool = False
    """By us, and so ours to lift."""
    taint: str | None = None
    """The same."""
    subject: str = ""
    """What the action is to replace."""
    slots: list[str] = Field([])
    expected: list[str] = Field([])
    """The cards that must work afterwards."""


class MaintenanceOutcome(Model):
    revision: str
    failure: str | None = None
    proven: bool = False
    """Whether validation passed, and did not just have nothing to test."""


class MaintenanceState(Model):
    version: Literal[1] = 1
    current: ActiveMaintenance | None = None
    done: dict[str, MaintenanceOutcome] = Field({})
    """By owner."""

    def outcome(self, owner: str, revision: str) -> MaintenanceOutcome | None:
        return found if (found := self.done.get(owner)) and found.revision == revision else None


class ValidationRecord(Model):
    version: Literal[1] = 1
    token: str = ""
    """Names the run."""
    request: str = ""
    hardware: str = ""
    time: float = 0
    stages: list[ValidationStage] = Field([], max_length=64)
    passed: str = ""
    """The hardware that last passed, unless a run has failed since."""


def to_annotation(model: Model) -> str:
    return model.model_dump_json(by_alias=True, exclude_none=True)


@lru_cache(maxsize=4096)
def parse_maintenance_state(annotation: str | None) -> MaintenanceState:
    try:
        return MaintenanceState.model_validate_json(annotation or "{}")
    except ValidationError:
        raise GpuyardError(
            f"its annotation {MAINTENANCE_ANNOTATION} is not a record of version 1; remove it, and any cordon"
        ) from None


@lru_cache(maxsize=4096)
def parse_validation(annotation: str | None) -> ValidationRecord:
    """One that cannot be read is only a reason to validate again."""
    try:
        return ValidationRecord.model_validate_json(annotation or "{}")
    except ValidationError:
        return ValidationRecord()


def parse_termination_message(message: str) -> list[ValidationStage]:
    """From a validation pod's termination message."""
    return parse_validation(f'{{"stages": {message}}}').stages
