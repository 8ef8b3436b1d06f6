"""The models of a GPUHealthRecord's status."""

from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema

from gpuyard.api.fields import Model, Text
from gpuyard.api.gpuhealthrecord.names import MAX_ERRORS, MAX_INCIDENTS, MAX_WORKLOADS, Blame
from gpuyard.api.health import MAX_EVIDENCE, MAX_FAULTS
from gpuyard.api.json_types import Json
from gpuyard.api.timestamps import parse_timestamp, timestamp

MAX_MESSAGE = 1024


def _whole_seconds(value: str | float) -> int:
    return int(parse_timestamp(value) if isinstance(value, str) else value)


_Time = Annotated[
    float,
    BeforeValidator(_whole_seconds),
    PlainSerializer(timestamp),
    WithJsonSchema({"type": "string", "format": "date-time", "maxLength": 64}),
]
"""Seconds since 1970 in Python, and a timestamp in the resource."""
_Message = Annotated[str, Field(max_length=MAX_MESSAGE)]


class _Part(Model):
    model_config = ConfigDict(populate_by_name=True)


class Card(_Part):
    uuid: Text | None = None
    """The UUID that the driver gives the GPU."""
    serial: Text | None = None
    """The serial of the board. A card with no UUID and no serial of its own is known only by its slot."""
    vendor: Text | None = None
    """The card's vendor, such as `nvidia` or `intel`."""
    model: Text | None = None
    """The card's product name."""


class Location(_Part):
    node: Text
    """The node in which the card was last seen."""
    slot: Text
    """The card's PCI address in that node."""
    since: _Time
    """When the record first had the card in this slot."""
    replaced: bool = False
    """Whether another card has been seen in the slot since."""


class OpenFault(_Part):
    id: Text
    """The ID of the fault. To clear the fault, put this ID in the annotation `gpuyard.dev/clear-faults`."""
    kind: Text
    """The kind of fault, such as `Xid` or `Lost`."""
    xid: int | None = None
    """The number of the NVIDIA Xid error, if the fault's kind is `Xid`."""
    message: _Message
    """A description of the fault, for a person to read."""
    evidence: Annotated[str, Field(max_length=MAX_EVIDENCE)] = ""
    """The kernel's line or the readings that show the fault."""
    action: Text
    """The action that was advised where the fault began."""
    since: _Time
    """When the fault began."""
    node: Text
    """The node in which the fault began."""
    slot: Text
    """The PCI address at which the fault began."""
    incident: Text
    """The ID of the incident that the fault is a part of."""
    moved: bool = False
    """Whether the card has left that slot since. Only a validation or a person then ends the fault."""
    follows: bool = True
    """Whether the fault keeps the card out of service in any other slot."""


class Workload(_Part):
    digest: Text
    """A digest of the workload's namespace, kind and name. `kubectl gpu suspects` shows the name."""
    gpus: int = 1
    """The number of GPUs that the workload had in the whole cluster at the time."""


class Incident(_Part):
    id: Text
    """The ID of the incident's first fault."""
    errors: list[Text] = Field(max_length=MAX_ERRORS, min_length=1)
    """The incident's errors in their order, such as `Xid 79` and `Lost`."""
    start: _Time
    """When the first fault began."""
    end: _Time | None = None
    """When the last fault ended. It is absent while a fault is open."""
    node: Text
    """The node that the card was in."""
    slot: Text
    """The card's PCI address in that node."""
    node_gpus: int = Field(1, alias="nodeGPUs")
    """The number of GPUs that the node had."""
    workloads: Annotated[list[Workload], Field(max_length=MAX_WORKLOADS)] | None = None
    """The workloads that had the card when the incident began. It is absent until the history has told."""
    blame: Blame = Blame.CARD
    """What the incident is held against: the `Card`, a `Workload` or the `Node`."""
    blamed_workload: Text | None = None
    """The digest of the workload that is blamed."""
    cleared: bool = False
    """Whether a person has cleared a verdict since, so that the incident no longer counts."""


class Verdict(_Part):
    id: Text
    """To clear the verdict, put this ID in the annotation `gpuyard.dev/clear-faults`."""
    kind: Text
    """The kind of the fault that the card shows for the verdict, which is `RepeatOffender`."""
    message: _Message
    """The reason for the verdict, for a person to read."""
    since: _Time
    """When the verdict was reached."""


class HealthRecord(_Part):
    """What is remembered of the card. The controller writes all of it."""

    card: Card
    """The card's identity."""
    location: Location
    """Where the card is, or was last seen."""
    faults: list[OpenFault] = Field([], max_length=MAX_FAULTS)
    """The card's own faults that have not ended. Those of its slot or its node are not recorded."""
    incidents: list[Incident] = Field([], max_length=MAX_INCIDENTS)
    """The card's latest incidents, oldest first. An incident is one burst of faults."""
    verdict: Verdict | None = None
    """This is set while the card is out of service as a repeat offender."""
    cleared_faults: list[Text] = Field([], max_length=MAX_FAULTS)
    """The IDs of the latest faults that a person or a validation ended, which an agent may still report."""

    def to_status(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def to_report(self) -> Json:
        """A report goes to the card's vendor, so it says nothing of workloads."""
        left_out: Json = {"cleared_faults": True, "incidents": {"__all__": {"workloads", "blamed_workload"}}}
        return self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=left_out)
