"""Judges every check and incident, and keeps the node's state and the health file up to date."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from gpuyard.api.gpu import Gpu
from gpuyard.api.health import Blame, Incident
from gpuyard.api.telemetry import Sample
from gpuyard.daemon.chore import Chore
from gpuyard.kubeletplugin.health import judge, records
from gpuyard.kubeletplugin.health.judge import Moment, Record
from gpuyard.kubeletplugin.settings import Settings
from gpuyard.kubeletplugin.state import Node
from gpuyard.vendors import pci
from gpuyard.vendors.host import read_text

log = logging.getLogger(__name__)

NO_SAMPLE = Sample(0, {})

# A program in a loop can raise thousands of Xids a second.
_REPEAT_SECONDS = 10
_SAVE_SECONDS = 1
_PASSING_SECONDS = 300
_STALE_SCANS = 3
_STALE_SECONDS = 60


class Monitor:
    def __init__(self, settings: Settings, node: Node) -> None:
        self.samples: dict[str, Sample] = {}
        self.answered: dict[str, float] = {}
        """When each GPU last did."""
        self.on_application_fault: Callable[[Incident], None] = lambda _: None
        self.on_check: Callable[[Mapping[str, Sample]], None] = lambda _: None
        self.chore = Chore("health file", self._save, None)
        self._settings = settings.health
        self._stale = max(_STALE_SECONDS, settings.scan_interval * _STALE_SCANS)
        self._host = settings.host
        self._boot = read_text(settings.host.path("/proc/sys/kernel/random/boot_id"))
        self._node = node
        self._path = settings.state_dir / records.FILE_NAME
        self._announced: dict[tuple[str, int | None], float] = {}
        self._gpus: dict[str, Gpu] = {}
        self._passing: dict[str, tuple[int | None, float]] = {}
        self._incident_at: dict[str, float] = {}
        self.records = records.load(self._path, node.name)
        self._saved = dict(self.records)
        self._show()

    def take_over(self) -> None:
        """From the agent that led until now."""
        self._saved = records.load(self._path, self._node.name)
        for slot, stored in self._saved.items():
            self.records[slot] = judge.merged(stored, self.records.get(slot, Record()))
            self._judge(slot, {})
        self._show()

    def examine(self, gpus: Sequence[Gpu], samples: Mapping[str, Sample]) -> None:
        for gpu in gpus:
            slot, sample = gpu.address, samples.get(gpu.address, NO_SAMPLE)
            record, before = self.records.get(slot, Record()), self.samples.get(slot, NO_SAMPLE)
            if (card := gpu.uuid or gpu.serial) and card != record.card:
                record, before = judge.for_card(record, card, self._epoch(gpu.pci.binding)), NO_SAMPLE
            self.records[slot], self.samples[slot], self._gpus[slot] = record, sample, gpu
            self.answered |= {slot: sample.time} if sample.time else {}
            self._judge(slot, _rates(before, sample))
        self._show()
        self.on_check(self.samples)

    def recent(self, slot: str) -> Sample:
        """With no values if they are stale."""
        sample, answered = self.samples.get(slot, NO_SAMPLE), self.answered.get(slot)
        return (
            replace(sample, values={}) if answered and time.monotonic() - answered > self._stale else sample
        )

    def hear(self, incident: Incident) -> bool:
        """Whether it is news."""
        slot, now = incident.address, time.monotonic()
        before, blame = self.records.get(slot, Record()), judge.blame(incident, self._settings)
        at = Moment(time.time(), self._epoch(pci.binding(self._host, slot)))
        self.records[slot] = after = judge.after_incident(before, incident, self._settings, at)
        if (before.faults, before.accepted, before.awaits_recovery) != (
            after.faults,
            after.accepted,
            after.awaits_recovery,
        ):
            self._incident_at[slot] = now
        if blame is Blame.APPLICATION:
            self._passing[slot] = incident.xid, now + _PASSING_SECONDS
        self._show()
        if before.faults == after.faults and now < self._announced.get((slot, incident.xid), 0):
            return False
        self._announced[slot, incident.xid] = now + _REPEAT_SECONDS
        log.warning("%s", incident.message, extra={"gpu": slot, "blame": blame})
        if blame is Blame.APPLICATION:
            self.on_application_fault(incident)
        return True

    def clear(self, slot: str, ids: Collection[str]) -> None:
        record, values = self.records.get(slot, Record()), self.samples.get(slot, NO_SAMPLE).values
        if cleared := [fault.message for fault in record.faults if fault.id in ids]:
            log.info("cleared on command", extra={"gpu": slot, "faults": cleared})
            self.records[slot] = judge.after_command(record, ids, values, time.time())
            self._judge(slot, {})
            self._show()

    def last_xid(self, slot: str) -> int | None:
        passing, until = self._passing.get(slot, (None, 0))
        faults = reversed(self.records.get(slot, Record()).faults)
        return next((f.xid for f in faults if f.xid), passing if time.monotonic() < until else None)

    async def close(self) -> None:
        try:
            await self._save()
        except OSError as error:
            log.error("cannot write %s: %s", self._path, error.strerror)

    def _judge(self, slot: str, rates: Mapping[str, float]) -> None:
        """By the last check, unless that was before an incident or a new binding."""
        if not (gpu := self._gpus.get(slot)):
            return
        record, sample = self.records[slot], self.samples[slot]
        if sample.values and sample.time < self._incident_at.get(slot, 0):
            return
        if not (record.faults and gpu.answers and gpu.pci.binding != pci.binding(self._host, slot)):
            at = Moment(time.time(), self._epoch(gpu.pci.binding))
            self.records[slot] = judge.after_check(record, gpu, sample.values, rates, self._settings, at)

    def _epoch(self, binding: int | None) -> str:
        return f"{self._boot}/{binding}"

    def _show(self) -> None:
        faults = {slot: record.faults for slot, record in self.records.items() if record.faults}
        if faults != self._node.state.faults:
            self.chore.wake()
            self._node.update(faults=faults)
        elif self.records != self._saved:
            self.chore.wake_in(_SAVE_SECONDS)

    async def _save(self) -> None:
        if self._node.state.leading and (current := dict(self.records)) != self._saved:
            await asyncio.to_thread(records.save, self._path, self._node.name, current)
            self._saved = current


def _rates(before: Sample, after: Sample) -> dict[str, float]:
    """A counter that went down was reset."""
    seconds = after.time - before.time
    rises = ((name, value - before.values.get(name, value)) for name, value in after.values.items())
    return {name: rise / max(seconds, 1) for name, rise in rises if rise > 0}
