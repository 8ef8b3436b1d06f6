"""Judges every check and incident, and keeps the node's state and the health file up to date."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from gpuyard.api.health import XidClass
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.partitions import names
from gpuyard.domain.telemetry import Sample
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.health import fabric, rules
from gpuyard.kubeletplugin.health.rules import CheckTime, GpuHealth
from gpuyard.kubeletplugin.health.store import HealthStore, StoredHealth
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.kubeletplugin.storage.machine_identity import boot_id, machine_ids
from gpuyard.vendors import registry
from gpuyard.vendors.hardware import pci

log = logging.getLogger(__name__)

NO_SAMPLE = Sample(0, {})

# A program in a loop can raise thousands of Xids a second.
_REPEAT_SECONDS = 10
_WARNING_SECONDS = 600
_SAVE_SECONDS = 1
_PASSING_SECONDS = 300
_STALE_SCANS = 3
_STALE_SECONDS = 60


class HealthMonitor:
    def __init__(self, settings: Settings, node: StateStore) -> None:
        self.samples: dict[str, Sample] = {}
        self.sampled_at: dict[str, float] = {}
        """When each GPU last did."""
        self.on_application_fault: Callable[[DriverEvent], None] = lambda _: None
        self.on_check: Callable[[Mapping[str, Sample]], None] = lambda _: None
        self.warn: Callable[[str, str], None] = lambda _reason, _message: None
        """It makes an Event."""
        self.loop = ControlLoop("health file", self._save, None)
        self._settings = settings.health
        self._stale = max(_STALE_SECONDS, settings.health.check_interval_seconds * _STALE_SCANS)
        self._host = settings.host
        self._boot = boot_id(settings.host)
        self._node = node
        self._file = HealthStore(settings.state_dir, settings.cdi_dir, node.name, machine_ids(settings.host))
        self._announced: dict[tuple[str, int | None, str | None], float] = {}
        self._warned: dict[tuple[str, int | None], float] = {}
        self._gpus: dict[str, Gpu] = {}
        self._passing: dict[str, tuple[int | None, float]] = {}
        self._incident_at: dict[str, float] = {}
        self._leads = False
        contents = self._file.read()
        self.records, self._unconfirmed = dict(contents.slots), dict(contents.unconfirmed)
        # The first save is made in any case: it notes the machine's IDs, and reserves room on the disk.
        self._saved: StoredHealth | None = None
        self._show()

    def take_over(self) -> None:
        """From the agent that led until now."""
        self._leads = True
        for slot, stored in self._file.read().slots.items():
            self.records[slot] = rules.merged(stored, self.records.get(slot, GpuHealth()))
            self._judge(slot, {})
        self._show()
        self.loop.trigger()

    def process_scan(self, gpus: Sequence[Gpu], samples: Mapping[str, Sample]) -> None:
        for gpu in gpus:
            slot, sample = gpu.address, samples.get(gpu.address, NO_SAMPLE)
            record, before = self.records.get(slot, GpuHealth()), self.samples.get(slot, NO_SAMPLE)
            if gpu.vendor != record.vendor:
                if record.vendor and not gpu.on_bus:  # The slot already has its successor.
                    continue
                record = rules.for_vendor(record, gpu.vendor, self._epoch(gpu.pci.binding))
            card = gpu.uuid or gpu.serial
            if card and (earlier := self._unconfirmed.pop(slot, None)) and earlier.gpu_id == card:
                record = rules.merged(earlier, record)
            if card and card != record.gpu_id:
                record, before = rules.for_gpu(record, card, self._epoch(gpu.pci.binding)), NO_SAMPLE
            self.records[slot], self.samples[slot], self._gpus[slot] = record, sample, gpu
            self.sampled_at |= {slot: sample.time} if sample.time else {}
            self._judge(slot, _rates(before, sample))
        self._show()
        self.on_check(self.samples)

    def with_fabric_problems(self, gpus: list[Gpu]) -> list[Gpu]:
        """A card that a layout keeps for virtual machines needs no fabric on the host."""
        if not (self._settings.wait_for_fabric and any(gpu.fabric_obstacle for gpu in gpus)):
            return gpus
        shapes = variants.desired_layouts(self._node.state, registry.vendor_profiles()[gpus[0].vendor])
        for_guests = {slot for slot, shape in shapes.items() if shape.passthrough and not shape.error}
        return [gpu if gpu.address in for_guests else fabric.with_fabric_problem(gpu) for gpu in gpus]

    def recent_sample(self, slot: str) -> Sample:
        """With no values if they are stale."""
        sample, answered = self.samples.get(slot, NO_SAMPLE), self.sampled_at.get(slot)
        return (
            replace(sample, values={}) if answered and time.monotonic() - answered > self._stale else sample
        )

    def process_driver_event(self, incident: DriverEvent) -> bool:
        """Whether it is news."""
        slot, now, incident = incident.address, time.monotonic(), self._located(incident)
        before, blame = self.records.get(slot, GpuHealth()), rules.classify(incident, self._settings)
        at = CheckTime(time.time(), self._epoch(pci.binding(self._host, slot)))
        self.records[slot] = after = rules.after_driver_event(before, incident, self._settings, at)
        if (before.faults, before.accepted, before.awaits_recovery) != (
            after.faults,
            after.accepted,
            after.awaits_recovery,
        ):
            self._incident_at[slot] = now
        if blame is XidClass.APPLICATION:
            self._passing[slot] = incident.xid, now + _PASSING_SECONDS
        self._show()
        subject = slot, incident.xid, incident.device
        if before.faults == after.faults and now < self._announced.get(subject, 0):
            return False
        self._announced[subject] = now + _REPEAT_SECONDS
        log.warning("%s", incident.message, extra={"gpu": slot, "blame": blame})
        if blame is XidClass.APPLICATION:
            self.on_application_fault(incident)
        elif rules.is_unclassified(incident, self._settings):
            self._warn_of(incident, now)
        return True

    def clear_faults(self, slot: str, ids: Collection[str]) -> None:
        record, values = self.records.get(slot, GpuHealth()), self.samples.get(slot, NO_SAMPLE).values
        if cleared := [fault.message for fault in record.faults if fault.id in ids]:
            log.info("cleared on command", extra={"gpu": slot, "faults": cleared})
            self.records[slot] = rules.after_clear_command(record, ids, values, time.time())
            self._judge(slot, {})
            self._show()

    def last_xid(self, slot: str) -> int | None:
        passing, until = self._passing.get(slot, (None, 0))
        faults = reversed(self.records.get(slot, GpuHealth()).faults)
        return next((f.xid for f in faults if f.xid), passing if time.monotonic() < until else None)

    async def close(self) -> None:
        try:
            await self._save()
        except OSError as error:
            log.error("cannot write %s: %s", self._file.path, error.strerror)

    def _located(self, incident: DriverEvent) -> DriverEvent:
        """It concerns the whole card unless the last scan has its partition."""
        gpu, ids = self._gpus.get(incident.address), incident.partition_ids
        found = [p for p in gpu.partitions if tuple(p.ids[: len(ids)]) == ids] if gpu and ids else ()
        if not (gpu and found):
            return incident
        # Without the ID of a compute instance, it concerns all into which its partition was split.
        partition = found[0] if len(ids) == len(found[0].ids) else replace(found[0], slices_used=None)
        device = names.device_name(registry.vendor_profiles()[gpu.vendor].device_name(gpu), partition)
        return replace(incident, device=device, message=f"{incident.message}, in the instance {partition}")

    def _warn_of(self, incident: DriverEvent, now: float) -> None:
        if self._leads and now >= self._warned.get((incident.address, incident.xid), 0):
            self._warned[incident.address, incident.xid] = now + _WARNING_SECONDS
            advice = "it stays in service unless its driver asks for a reset"
            self.warn("GPUUnknownXid", f"GPU {incident.address} had {incident.message}; {advice}")

    def _judge(self, slot: str, rates: Mapping[str, float]) -> None:
        """By the last check, unless that was before an incident or a new binding."""
        if not (gpu := self._gpus.get(slot)):
            return
        record, sample = self.records[slot], self.samples[slot]
        if sample.values and sample.time < self._incident_at.get(slot, 0):
            return
        if not (record.faults and gpu.responsive and gpu.pci.binding != pci.binding(self._host, slot)):
            at = CheckTime(time.time(), self._epoch(gpu.pci.binding))
            self.records[slot] = rules.after_check(record, gpu, sample.values, rates, self._settings, at)
            if record.faults and self._leads:
                self._end_harmless(gpu, sample)

    def _end_harmless(self, gpu: Gpu, sample: Sample) -> None:
        before, harmless = (
            self.records[gpu.address],
            registry.vendor_profiles()[gpu.vendor].upstream.harmless_xids,
        )
        after = rules.without_harmless_xids(before, harmless, sample.values, self._settings)
        self.records[gpu.address] = after
        if ended := ", ".join(f"Xid {fault.xid}" for fault in before.faults if fault not in after.faults):
            why = "neither the built-in table nor the policy blames that on the card"
            self.warn("GPUFaultDismissed", f"GPU {gpu.address} is no longer held out for {ended}: {why}")

    def _epoch(self, binding: int | None) -> str:
        return f"{self._boot}/{binding}"

    def _show(self) -> None:
        faults = {slot: record.faults for slot, record in self.records.items() if record.faults}
        if faults != self._node.state.faults:
            self.loop.trigger()
            self._node.update(faults=faults)
        elif StoredHealth(self.records, self._unconfirmed) != self._saved:
            self.loop.trigger_after(_SAVE_SECONDS)

    async def _save(self) -> None:
        current = StoredHealth(dict(self.records), dict(self._unconfirmed))
        if self._node.state.is_leader and current != self._saved:
            self._saved = None  # A write that fails may still have changed the copy.
            await asyncio.to_thread(self._file.write, current)
            self._saved = current


def _rates(before: Sample, after: Sample) -> dict[str, float]:
    """A counter that went down was reset."""
    seconds = after.time - before.time
    rises = ((name, value - before.values.get(name, value)) for name, value in after.values.items())
    return {name: rise / max(seconds, 1) for name, rise in rises if rise > 0}
