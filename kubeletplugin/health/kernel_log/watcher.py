"""Turns the kernel's new records into events for the health monitor, and stores how far it has come."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuyard.api.health import FaultKind, XidClass
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.kernel_log.events import LogEvent, Subject
from gpuyard.domain.kernel_log.kmsg import KmsgRecord
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.health.kernel_log import cursor
from gpuyard.kubeletplugin.health.kernel_log.affected_gpus import AffectedGpus, event_for
from gpuyard.kubeletplugin.health.kernel_log.batch import EventBatch
from gpuyard.kubeletplugin.health.kernel_log.cursor import Cursor
from gpuyard.kubeletplugin.health.kernel_log.duplicates import XidMatcher
from gpuyard.kubeletplugin.health.kernel_log.failed_starts import FailedStarts
from gpuyard.kubeletplugin.health.kernel_log.reader import KmsgReader
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.kubeletplugin.storage.machine_identity import boot_id
from gpuyard.vendors.kernel_log import KernelLogParser

log = logging.getLogger(__name__)

UNREADABLE = "KernelLogUnreadable"
DETAILS_SECONDS = 0.5
"""An event waits this long for a detail that the driver or the next line is likely to give."""

_DELIVERY_SECONDS = 0.1
_SECONDS_BETWEEN_SAVES = 5
_REOPEN_SECONDS = 30


class KernelLogWatcher:
    """Only the leading agent reads the log. The next leader goes on from where this one has stopped."""

    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        monitor: HealthMonitor,
        set_warning: Callable[[str, str | None], None],
    ) -> None:
        """`set_warning` takes a reason, and a message or None, as `CapabilityWarnings.set` does."""
        self._host = settings.host
        self._path = settings.state_dir / cursor.FILE_NAME
        self._store = store
        self._monitor = monitor
        self._set_warning = set_warning
        self._started = self._opened_at = time.monotonic()
        self._scan_interval = settings.scan_interval
        self._affected = AffectedGpus(settings.host)
        self._parser = KernelLogParser()
        self._matcher = XidMatcher()
        self._batch = EventBatch()
        self._reader: KmsgReader | None = None
        self._delivery: asyncio.TimerHandle | None = None
        self._delivered_at = -math.inf
        self._saved: Cursor | None = None
        self._saving = asyncio.Lock()
        self._boot_id: str | None = None
        self._next_sequence = 0
        self._has_unsaved_events = False
        self._counted_already: Counter[tuple[str, int]] | None = None
        """The Xids that were counted without the cursor moving. It is None once the old records are read."""
        self._loop = ControlLoop("kernel log", self._reconcile, None)
        self.loops = [self._loop, FailedStarts(store, monitor).loop]
        monitor.event_filter = self._on_driver_event
        store.subscribe(self._loop.trigger, _is_needed)
        store.subscribe(lambda: self._affected.observe(store.state), lambda state: state.gpus)
        self._affected.observe(store.state)

    async def close(self) -> None:
        """Call this while the agent is still the leader."""
        if not self._reader:
            return
        self._reader.read()
        self._reader.close()
        self._deliver(math.inf)
        try:
            await self._save()
        except OSError as error:
            log.error("cannot write %s: %s", self._path, error.strerror)

    async def _reconcile(self) -> None:
        if not _is_needed(self._store.state):
            return
        if self._saved is None:
            self._saved = await asyncio.to_thread(cursor.load, self._path)
            self._boot_id, self._next_sequence = self._saved.boot_id, self._saved.next_sequence
        if not (self._reader and self._reader.is_open):
            self._open(self._saved)
        await self._save()

    def _open(self, saved: Cursor) -> None:
        ended, self._reader = self._reader, None
        self._deliver(math.inf)
        try:
            if ended and ended.error:
                raise ended.error
            self._reader = KmsgReader(self._host.path("/dev/kmsg"), self._on_records, self._loop.trigger)
        except OSError as error:
            effect = "errors that only the kernel's log shows go unnoticed"
            self._set_warning(UNREADABLE, f"the agent cannot read /dev/kmsg ({error.strerror}), so {effect}")
            self._loop.trigger_after(_REOPEN_SECONDS)
            return
        self._opened_at = time.monotonic()
        boot = boot_id(self._host)
        if boot != self._boot_id:
            self._boot_id, self._next_sequence = boot, 0
        self._parser = KernelLogParser()
        self._matcher = XidMatcher()
        self._counted_already = Counter() if ended else self._xid_counts() - Counter(saved.xids)

    def _on_records(self, records: Sequence[KmsgRecord]) -> None:
        now = time.monotonic()
        for record in records:
            if not record.from_kernel:
                continue
            # A record that has been dealt with is parsed too, since it may name the GPU of a later one.
            found = self._parser.parse(record.text, record.seconds)
            if record.sequence >= self._next_sequence:
                self._next_sequence = record.sequence + 1
                for each in found:
                    self._add(each, record, now)
        if self._counted_already is not None and self._reader and not self._reader.is_behind:
            self._counted_already = None
            self._set_warning(UNREADABLE, None)
            self._loop.trigger()
        self._deliver(math.inf if self._batch.is_full else now)

    def _add(self, found: LogEvent, record: KmsgRecord, now: float) -> None:
        event = found.event
        if found.is_polled or (event.is_duplicate and not event.process):
            return
        if event.is_duplicate and self._batch.add_details(event):
            return
        # The log's clock drifts from ours, so only a record that was waiting at the start can count as old.
        is_old = self._counted_already is not None and record.seconds < self._started
        is_duplicate = event.is_duplicate
        if event.xid is not None:
            if self._counted_already and self._counted_already[event.address, event.xid] > 0:
                self._counted_already[event.address, event.xid] -= 1
                is_duplicate = True
            elif not is_old:
                is_duplicate = self._matcher.is_logged_duplicate(event.address, event.xid, now)
        if is_old or is_duplicate:
            occurred = time.time() - max(now - record.seconds, 0) if is_old else None
            found = replace(found, event=replace(event, occurred=occurred, is_duplicate=is_duplicate))
        if self._awaits_details(found.event):
            due = now + DETAILS_SECONDS
        else:
            due = self._delivered_at + _DELIVERY_SECONDS
        if found.subject is Subject.NIC:  # Only the second scan says which adapter is next to which GPU.
            due = max(due, self._opened_at + 2 * self._scan_interval)
        self._batch.add(found, due)

    def _awaits_details(self, event: DriverEvent) -> bool:
        """Without its partition or its process, an event would be held against all of the GPU's pods."""
        if event.is_duplicate or event.occurred:
            return False
        if event.kind is FaultKind.ENGINE_HANG:
            return not event.process
        state = self._store.state
        if event.xid is None or event.partition_ids or state.observing:
            return False
        return any(
            gpu.partitions for gpus in state.gpus.values() for gpu in gpus if gpu.address == event.address
        )

    def _deliver(self, due_by: float) -> None:
        now = time.monotonic()
        for found in self._batch.take_due(due_by):
            self._delivered_at = now
            event = found.event
            if event.xid is not None and not event.occurred:
                event = replace(event, partition_ids=self._matcher.partition_ids(event, now))
            for gpu in self._affected.of(found, self._store.state, self._monitor.samples):
                self._monitor.process_log_event(event_for(gpu, event))
                if event.xid is not None or event.xid_class is not XidClass.IGNORED:
                    self._save_soon()
        if self._delivery:
            self._delivery.cancel()
            self._delivery = None
        if (due := self._batch.next_due) is not None:
            self._delivery = asyncio.get_running_loop().call_later(due - now, self._deliver, due)

    def _on_driver_event(self, event: DriverEvent) -> DriverEvent:
        if event.xid is None or not self._reader:
            return event
        # The driver logs an Xid before it reports it, so its line is there to be read.
        self._reader.read()
        self._save_soon()
        if not self._matcher.is_reported_duplicate(
            event.address, event.xid, event.partition_ids, time.monotonic()
        ):
            return event
        return self._batch.take_line_of(event) or replace(event, is_duplicate=True)

    def _save_soon(self) -> None:
        """Records that caused no event are harmless to read again, so they alone cause no write."""
        self._has_unsaved_events = True
        self._loop.trigger_debounced(_SECONDS_BETWEEN_SAVES)

    async def _save(self) -> None:
        async with self._saving:
            if not (self._reader and self._saved):
                return
            self._reader.read()
            # The cursor must pass no undelivered event, and no counted Xid may lie ahead of it.
            if self._reader.is_behind or self._batch.next_due is not None:
                self._loop.trigger_after(_SECONDS_BETWEEN_SAVES)
                return
            position = Cursor(self._boot_id, self._next_sequence, dict(self._xid_counts()))
            if self._has_unsaved_events or position != replace(
                self._saved, next_sequence=self._next_sequence
            ):
                await self._write(position)

    async def _write(self, position: Cursor) -> None:
        self._has_unsaved_events = False
        try:
            # If the agent is killed in between, a record is read twice. In the other order it would be lost.
            await self._monitor.flush()
            await asyncio.to_thread(cursor.save, self._path, position)
        except BaseException:
            self._has_unsaved_events = True
            raise
        self._saved = position

    def _xid_counts(self) -> Counter[tuple[str, int]]:
        records = self._monitor.records.items()
        return Counter(
            {(address, xid): count for address, health in records for xid, count in health.xids.items()}
        )


def _is_needed(state: NodeState) -> bool:
    """A line means nothing until the GPUs are known."""
    return state.is_leader and state.scanned and bool(state.whole_gpus)
