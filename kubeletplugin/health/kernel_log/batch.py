"""Holds the log's events for a moment, so that a flood of repeats reaches the health monitor as a few."""

from dataclasses import dataclass, replace

from gpuyard.domain.health import DriverEvent, GpuProcess
from gpuyard.domain.kernel_log.events import LogEvent

MAX_EVENTS = 64
"""A batch that has this many different events is due at once."""

_MAX_PROCESSES = 4


@dataclass
class _Repeats:
    first: LogEvent
    due: float
    count: int = 0
    occurred: float | None = None

    def as_one(self) -> LogEvent:
        return replace(self.first, event=replace(self.first.event, count=self.count, occurred=self.occurred))


class EventBatch:
    """Times are on the monotonic clock."""

    def __init__(self) -> None:
        self._events: dict[tuple[object, ...], dict[GpuProcess | None, _Repeats]] = {}

    @property
    def is_full(self) -> bool:
        return sum(map(len, self._events.values())) >= MAX_EVENTS

    @property
    def next_due(self) -> float | None:
        return min((repeats.due for repeats in self._all()), default=None)

    def add(self, found: LogEvent, due: float) -> None:
        """Only events that have the same effect are merged, so that no flood can hide a graver line."""
        event = found.event
        effect = event.kind, event.message, event.xid_class, event.action, event.partition_ids
        key = (event.address, *effect, event.is_duplicate, event.occurred is None, found.uuid)
        by_process = self._events.setdefault(key, {})
        process = event.process
        if process not in by_process and len(by_process) >= _MAX_PROCESSES:
            process = next(reversed(by_process))
        repeats = by_process.setdefault(process, _Repeats(found, due))
        repeats.count += 1
        repeats.occurred = event.occurred

    def add_details(self, second: DriverEvent) -> bool:
        """Give the process that an error's second line names to its first line, if that still waits here."""
        for repeats in self._all():
            first = repeats.first.event
            if (first.address, first.kind) == (second.address, second.kind) and not first.process:
                detailed = replace(first, process=second.process, evidence=second.evidence)
                repeats.first = replace(repeats.first, event=detailed)
                return True
        return False

    def take_line_of(self, reported: DriverEvent) -> DriverEvent | None:
        """Remove and return one uncounted line that may be about the Xid that the driver has reported."""
        for repeats in self._all():
            logged = repeats.first.event
            if (
                (logged.address, logged.xid) == (reported.address, reported.xid)
                and logged.partition_ids == reported.partition_ids[: len(logged.partition_ids)]
                and repeats.count
                and not (logged.is_duplicate or logged.occurred)
            ):
                repeats.count -= 1
                return replace(logged, partition_ids=reported.partition_ids)
        return None

    def take_due(self, now: float) -> list[LogEvent]:
        due = [repeats.as_one() for repeats in self._all() if repeats.due <= now and repeats.count]
        self._events = {
            key: waiting
            for key, by_process in self._events.items()
            if (waiting := {process: repeats for process, repeats in by_process.items() if repeats.due > now})
        }
        return due

    def _all(self) -> list[_Repeats]:
        return [repeats for by_process in self._events.values() for repeats in by_process.values()]
