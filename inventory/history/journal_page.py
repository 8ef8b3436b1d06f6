"""Parses and validates a page of an agent's journal, so that one bad node cannot stop the others' history."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.domain import journal

MAX_BYTES = 16 * 2**20

_Text = Annotated[str, AfterValidator(lambda text: text.replace("\0", "")[:512])]
_Time = Annotated[float, Field(ge=0, lt=journal.MAX_TIME)]
_Count = Annotated[int, Field(ge=0, le=2**64)]


class EntryData(BaseModel):
    """The fields that an entry of any kind may have. PostgreSQL refuses a NUL, so texts lose theirs."""

    machine: _Text | None = None
    slot: _Text | None = None
    uuid: _Text | None = None
    serial: _Text | None = None
    chassis: _Text | None = None
    model: _Text | None = None
    device_id: _Text | None = Field(None, alias="deviceID")
    pod: _Text | None = None
    pod_uid: _Text | None = Field(None, alias="podUID")
    pods: Annotated[list[_Text], Field(max_length=journal.MAX_PODS_PER_FAULT)] | None = None
    count: _Count | None = None
    workload: _Text | None = None
    resource: _Text | None = None
    device: _Text | None = None
    claim: _Text | None = None
    portion: float | None = Field(None, ge=0, le=1024)
    driver: _Text | None = None
    firmware: Annotated[dict[_Text, _Text], Field(max_length=32)] | None = None
    counters: Annotated[dict[_Text, _Count], Field(max_length=64)] | None = None
    tallies: Annotated[list[tuple[_Text, _Text, _Time, _Time]], Field(max_length=4096)] | None = None
    source: _Text | None = None
    fault: _Text | None = None
    xid: int | None = Field(None, ge=0, lt=2**63)
    message: _Text | None = None
    evidence: _Text | None = None
    process: _Text | None = None
    pid: _Count | None = None
    reason: _Text | None = None
    serials: Annotated[list[tuple[_Text, _Text]], Field(max_length=1024)] | None = None


class JournalEntry(BaseModel):
    id: _Text
    kind: _Text
    started: _Time
    ended: _Time | None
    data: EntryData


class JournalPage(BaseModel):
    version: Literal[1]
    id: _Text
    began: _Time
    complete_since: _Time = Field(alias="completeSince")
    """Some entries that ended before this time have been trimmed."""
    restarted: bool
    """Whether the page starts at the journal's beginning, and not at the cursor that was asked for."""
    cursor: int = Field(ge=0, lt=2**63)
    spans: list[JournalEntry] = Field(max_length=journal.PAGE_SIZE * 5)
    now: _Time | None = None
    """The time by the journal's clock, once that clock has agreed with a controller's."""

    @property
    def is_last(self) -> bool:
        """Whether the page reaches the end of the journal."""
        return len(self.spans) < journal.PAGE_SIZE


def parse(body: bytes) -> JournalPage:
    try:
        return JournalPage.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its JSON"
        raise GpuyardError(f"its journal cannot be read: {where}: {first['msg']}") from None
