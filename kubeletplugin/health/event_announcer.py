"""Logs the drivers' events and passes them on, without the repeats of a program that fails in a loop."""

import logging
import time
from collections.abc import Callable

from gpuyard.api.health import XidClass
from gpuyard.domain.health import DriverEvent

log = logging.getLogger(__name__)

# A program in a loop can cause thousands of Xids a second, so repeats are announced only this often.
_SECONDS_BETWEEN_REPEATS = 10
_SECONDS_BETWEEN_UNKNOWN_XID_EVENTS = 600
_APPLICATION_XID_SHOWN_SECONDS = 300
_MAX_REMEMBERED_PROCESSES = 256

EventListener = Callable[[DriverEvent], None]


class EventAnnouncer:
    def __init__(self, listeners: list[EventListener], on_unknown_xid: EventListener) -> None:
        self._listeners = listeners
        self._on_unknown_xid = on_unknown_xid
        self._repeats_until: dict[tuple[object, ...], float] = {}
        self._next_unknown_xid_event: dict[tuple[str, int], float] = {}
        self._application_xids: dict[str, dict[str | None, tuple[int, float]]] = {}
        """By GPU and partition, the last Xid that an application caused, and until when it is shown."""

    def announce(self, event: DriverEvent, *, changed_faults: bool) -> bool:
        """Return False if the event only repeats a recent one. Its class must be the policy's."""
        now = time.monotonic()
        if event.xid_class is XidClass.APPLICATION and event.xid and not event.occurred:
            by_device = self._application_xids.setdefault(event.address, {})
            by_device.pop(event.device, None)
            by_device[event.device] = (event.xid, now + _APPLICATION_XID_SHOWN_SECONDS)
        if self._is_repeat(event, now) and not changed_faults:
            return False
        for listener in self._listeners:
            listener(event)
        if event.is_duplicate:
            return True
        blame = event.xid_class or XidClass.IGNORED
        log.warning("%s", event.message, extra={"gpu": event.address, "blame": blame})
        if event.xid and not event.xid_class and not event.occurred:
            key = (event.address, event.xid)
            if now >= self._next_unknown_xid_event.get(key, 0):
                self._next_unknown_xid_event[key] = now + _SECONDS_BETWEEN_UNKNOWN_XID_EVENTS
                self._on_unknown_xid(event)
        return True

    def recent_application_xids(self, address: str) -> list[tuple[str | None, int]]:
        """Return the last Xid of each partition, and of the whole GPU under None, with the newest last."""
        now = time.monotonic()
        by_device = self._application_xids.get(address, {})
        return [(device, xid) for device, (xid, shown_until) in by_device.items() if now < shown_until]

    def _is_repeat(self, event: DriverEvent, now: float) -> bool:
        """Another process's error is no repeat, unless so many processes fail that they flood the log."""
        self._repeats_until = {key: until for key, until in self._repeats_until.items() if now < until}
        process = event.process if len(self._repeats_until) < _MAX_REMEMBERED_PROCESSES else None
        is_late = bool(event.occurred)
        key = (event.address, event.kind, event.xid, event.device, event.is_duplicate, is_late, process)
        is_repeat = key in self._repeats_until
        self._repeats_until.setdefault(key, now + _SECONDS_BETWEEN_REPEATS)
        return is_repeat
