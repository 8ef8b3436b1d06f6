"""The models of a GPURemediation, and its CustomResourceDefinition."""

from typing import Annotated

from pydantic import ConfigDict, Field

from gpuyard.api.fields import Model, Name, PciAddress, Text
from gpuyard.api.gpuremediation.names import KIND, PLURAL, Outcome, State, Step
from gpuyard.api.health import MAX_EVIDENCE, MAX_FAULTS
from gpuyard.api.json_types import Json
from gpuyard.api.schema import cluster_resource, resource_schema

MAX_ATTEMPTS = 16
MAX_MESSAGE = 1024
MAX_LISTED_FAULTS = MAX_FAULTS + 1
"""Being lost or hung is one more fault than a PhysicalGPU lists."""

_Message = Annotated[str, Field(max_length=MAX_MESSAGE)]
_Time = Annotated[str, Field(max_length=64, json_schema_extra={"format": "date-time"})]


class _Part(Model):
    model_config = ConfigDict(populate_by_name=True)


class Card(_Part):
    node: Name
    """The node that the GPU is in."""
    slot: PciAddress
    """The GPU's PCI address."""
    uuid: Text | None = None
    """The UUID that the driver gives the GPU."""
    serial: Text | None = None
    """The serial of the GPU's board, unless only the slot tells the board's GPUs apart."""


class RemediationSpec(_Part):
    gpu: Card
    """The GPU, where its first fault was seen. It is followed by its UUID, or else by its serial."""
    approved: Text | None = None
    """Allows the one step whose `status.stepId` this is."""
    release: Text | None = None
    """Any new value ends the remediation. It lifts the GPU's hold and its mark, and clears no fault."""


class Fault(_Part):
    id: Text
    """The fault's ID in the PhysicalGPU."""
    kind: Text
    """The kind of fault."""
    xid: int | None = None
    """The number of the Xid error."""
    action: Text
    """What the fault calls for."""
    message: _Message
    """What is wrong."""
    evidence: Annotated[str, Field(max_length=MAX_EVIDENCE)] | None = None
    """The kernel's line, or the readings, that showed the fault."""
    since: _Time
    """When the fault began."""


class Attempt(_Part):
    id: Text
    """The attempt's `stepId`, or `outside` for a reboot that was not made for this GPU."""
    step: Step
    """What was tried."""
    started_at: _Time
    """When the attempt was asked for."""
    ended_at: _Time | None = None
    """When it got its outcome."""
    outcome: Outcome | None = None
    """How it ended. `NotRun` and `NotValidated` are not held against the GPU."""
    message: _Message | None = None
    """The details of the outcome."""


class PreviousRepair(_Part):
    step: Step
    """The step that ended the faults."""
    ended_at: _Time
    """When the GPU returned to service."""
    faults: list[Text] = Field(max_length=MAX_LISTED_FAULTS)
    """The kinds of those faults, each with its Xid if it had one."""


class Report(_Part):
    marked_at: _Time
    """When the GPU was marked for replacement."""
    cause: _Message
    """Why it was marked."""
    gpu: Card
    """The GPU, and where it was then."""
    product_name: Text | None = None
    """The GPU's model."""
    driver_version: Text | None = None
    """The version of its driver."""
    firmware: dict[str, Text] = Field({}, max_length=32)
    """Its firmware versions, by component."""


class RemediationStatus(_Part):
    state: State = State.WAITING
    """How the remediation stands."""
    reason: Text | None = None
    """The cause of the state, as one CamelCase word that programs can rely on."""
    message: _Message | None = None
    """The cause of the state, for a person to read."""
    gpu: Card | None = None
    """The GPU, where it was last seen."""
    step: Step | None = None
    """The step that runs, or that comes next."""
    step_id: Text | None = None
    """The value of `spec.approved` that allows this step, once."""
    held: bool = False
    """Whether a GPUCordon keeps the GPU out of service until it has passed validation."""
    faults: list[Fault] = Field([], max_length=MAX_LISTED_FAULTS)
    """The faults that the GPU has had since `startedAt`."""
    attempts: list[Attempt] = Field([], max_length=MAX_ATTEMPTS)
    """The latest attempts, oldest first. One without an outcome has not ended."""
    started_at: _Time | None = None
    """When the controller noticed the present trouble."""
    ended_at: _Time | None = None
    """When the GPU was repaired or released."""
    last_repair: Step | None = None
    """The last reset or reboot since `startedAt`. A fault that is still there gets the step after it."""
    previous_repair: PreviousRepair | None = None
    """The repair that last returned the GPU to service. A fault that is back soon gets the step after it."""
    failed_validation: bool = False
    """Whether the GPU has failed a validation since `lastRepair`."""
    boot_id: Text | None = None
    """The boot of the node in which the GPU was last seen."""
    sequence: int = 0
    """A counter that makes each `stepId` new."""
    observed_release: Text | None = None
    """The value of `spec.release` that has been acted on."""
    report: Report | None = None
    """The facts for a warranty return (RMA). `kubectl gpu remediation report` adds the GPU's history."""


_COLUMNS = (
    ("Node", "string", ".status.gpu.node"),
    ("Slot", "string", ".status.gpu.slot"),
    ("State", "string", ".status.state"),
    ("Step", "string", ".status.step"),
    ("Reason", "string", ".status.reason"),
    ("Age", "date", ".status.startedAt"),
)
_WIDE = (
    ("Serial", "string", ".status.gpu.serial"),
    ("UUID", "string", ".status.gpu.uuid"),
    ("Message", "string", ".status.message"),
)


def definition() -> Json:
    description = "Tracks the repair of one faulty GPU. The controller creates and deletes it."
    schema = resource_schema(description, RemediationSpec, RemediationStatus)
    return cluster_resource({"kind": KIND, "plural": PLURAL}, schema, _COLUMNS, _WIDE)
