"""What a line of the kernel's log says, and the interface of the parsers that find it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from gpuyard.api.health import MAX_EVIDENCE
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.text import printable

ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
"""A pattern for a PCI address as the kernel prints it."""
MAX_PROCESS_NAME = 15
"""A process chooses up to this many bytes as its name, and drivers print them as they are."""


class Subject(StrEnum):
    """What is at the address that a line names, and so which GPUs the line is about."""

    GPU = "GPU"
    PCI_DEVICE = "PCIDevice"
    """The line is about the GPU at this address, or about those under it if it is a port."""
    SWITCH = "Switch"
    """The line is about all of the vendor's GPUs that are linked through switches."""
    NIC = "NIC"
    """The line is about the GPUs that are next to this network adapter."""


@dataclass(frozen=True)
class LogEvent:
    event: DriverEvent
    """Its address is the one in the line, which is a GPU's only if the subject is."""
    subject: Subject = Subject.GPU
    vendor: str | None = None
    uuid: str | None = None
    """The UUID that the log last gave for the address."""
    serial: str | None = None
    is_polled: bool = False
    """Whether the line only repeats a state that the agent's periodic check reads from the driver."""


class LineParser(Protocol):
    """Reads one boot's records in order, since one error may take several of them."""

    prefixes: tuple[str, ...]
    """The parser is given only the records that begin with one of these."""
    kernel_drivers: tuple[str, ...]
    """The names of the vendor's GPU drivers, with which the kernel begins its lines about their devices."""

    def parse(self, text: str, seconds: float) -> Sequence[LogEvent]:
        """A pattern must match from the start of `text`, which may quote what a workload chose."""


def as_evidence(text: str) -> str:
    """Return the text as one printable line that is short enough to store."""
    return printable(" ".join(text[: MAX_EVIDENCE * 2].split()))[:MAX_EVIDENCE]


class LinePairs:
    """Tells when a line is the second of two different lines that a driver prints for one error."""

    _SECONDS_APART = 10
    _MAX_WAITING = 256

    def __init__(self) -> None:
        self._first: dict[object, tuple[str, float]] = {}

    def is_second(self, error: object, form: str, seconds: float) -> bool:
        """`error` identifies the device and the kind of error, and `form` names this one of the two lines."""
        first_form, first_seconds = self._first.pop(error, (form, seconds))
        if first_form != form and abs(seconds - first_seconds) <= self._SECONDS_APART:
            return True
        if len(self._first) >= self._MAX_WAITING:
            del self._first[next(iter(self._first))]
        self._first[error] = form, seconds
        return False
