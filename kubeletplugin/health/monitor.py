"""Applies the health rules to every scan and driver event, and stores the faults in `health.json`."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from gpuyard.api.health import XidClass
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.partitions import names
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.health import event_rules, fabric, gpu_health, rules
from gpuyard.kubeletplugin.health.checks.hardware import HardwareChecks
from gpuyard.kubeletplugin.health.event_announcer import EventAnnouncer, EventListener
from gpuyard.kubeletplugin.health.gpu_health import CheckTime, GpuHealth
from gpuyard.kubeletplugin.health.store import HealthStore, StoredHealth
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.kubeletplugin.storage.machine_identity import boot_id, machine_ids
from gpuyard.vendors import registry
from gpuyard.vendors.hardware import pci

log = logging.getLogger(__name__)

NO_SAMPLE = Sample(0, {})

_SAVE_DELAY_SECONDS = 1
# A sample is stale once it is older than both of these.
_STALE_CHECKS = 3
_STALE_SECONDS = 60
_MAX_LATE_EVENTS = 256
_BROKEN = (UnavailableReason.LOST, UnavailableReason.HUNG, UnavailableReason.DRIVER_UNUSABLE)


class HealthMonitor:
    """The mappings are by PCI address."""

    def __init__(self, settings: Settings, store: StateStore) -> None:
        self.samples: dict[str, Sample] = {}
        self.sampled_at: dict[str, float] = {}
        """When each GPU last responded, on the monotonic clock."""
        self.event_filter: Callable[[DriverEvent], DriverEvent] = lambda event: event
        """Marks a driver's event as a duplicate if the kernel's log has shown it already."""
        self.event_listeners: list[EventListener] = []
        """Each is given every event that is no mere repeat, with the class that the policy gives it."""
        self.check_requests: list[Callable[[], None]] = []
        """Each asks one vendor for a health check."""
        self.on_check: Callable[[Mapping[str, Sample]], None] = lambda _: None
        self.warn: Callable[[str, str], None] = lambda _reason, _message: None
        """Records a Warning Event on the Node."""
        self.loop = ControlLoop("health file", self.flush, None)
        self._config = settings.config
        self._stale_seconds = max(_STALE_SECONDS, settings.config.check_interval_seconds * _STALE_CHECKS)
        self._host = settings.host
        self._checks = HardwareChecks()
        self._boot_id = boot_id(settings.host)
        store.update(boot_id=self._boot_id)
        self._store = store
        self._file = HealthStore(settings.state_dir, settings.cdi_dir, store.name, machine_ids(settings.host))
        self._announcer = EventAnnouncer(self.event_listeners, self._warn_of_unknown_xid)
        self._gpus: dict[str, Gpu] = {}
        self._changed_by_event_at: dict[str, float] = {}
        self._late_events: dict[str, deque[DriverEvent]] = {}
        """The hardware errors from before the agent started, which wait for their GPU's first scan."""
        self._is_leader = False
        self._saving = asyncio.Lock()
        stored = self._file.read()
        self.records = dict(stored.slots)
        self._unconfirmed = dict(stored.unconfirmed)
        # The first save always writes: it stores the machine's IDs, and reserves room on the disk.
        self._saved: StoredHealth | None = None
        self._update_state()

    def take_over(self) -> None:
        """Become the node's leading agent, and merge in what the previous leader stored."""
        self._is_leader = True
        for address, stored in self._file.read().slots.items():
            self.records[address] = gpu_health.merged(stored, self.records.get(address, GpuHealth()))
            self._apply_last_check(address, {})
        self._update_state()
        self.loop.trigger()

    def process_scan(self, gpus: Sequence[Gpu], samples: Mapping[str, Sample]) -> None:
        for gpu in gpus:
            self._process_gpu(gpu, samples.get(gpu.address, NO_SAMPLE))
            for event in self._late_events.pop(gpu.address, ()):
                self._process_event(event)
        self._update_state()
        self.on_check(self.samples)

    def with_fabric_problems(self, gpus: list[Gpu]) -> list[Gpu]:
        """Mark the GPUs that wait for their NVLink fabric. A GPU kept for a VM needs none on the host."""
        if not (self._config.wait_for_fabric and any(gpu.fabric_obstacle for gpu in gpus)):
            return gpus
        layouts = variants.desired_layouts(self._store.state, registry.vendor_profiles()[gpus[0].vendor])
        for_vms = {address for address, layout in layouts.items() if layout.passthrough and not layout.error}
        return [gpu if gpu.address in for_vms else fabric.with_fabric_problem(gpu) for gpu in gpus]

    def recent_sample(self, address: str) -> Sample:
        """Return the GPU's last sample, without its values if they are stale."""
        sample = self.samples.get(address, NO_SAMPLE)
        sampled_at = self.sampled_at.get(address)
        if sampled_at and time.monotonic() - sampled_at > self._stale_seconds:
            return replace(sample, values={}, partitions={})
        return sample

    def process_driver_event(self, event: DriverEvent) -> bool:
        """Apply an event from NVML or udev, and return False if it only repeats a recent one."""
        return self._process_event(self.event_filter(event))

    def process_log_event(self, event: DriverEvent) -> None:
        """Apply an event from the kernel's log."""
        is_fault = event_rules.classify(event, self._config) is XidClass.HARDWARE
        if event.occurred and is_fault and event.address not in self._gpus:
            waiting = self._late_events.setdefault(event.address, deque(maxlen=_MAX_LATE_EVENTS))
            waiting.append(event)
        elif self._process_event(event) and not event.is_duplicate:
            for request_check in self.check_requests:  # It shows whether the driver now wants a reset.
                request_check()

    def clear_faults(self, address: str, fault_ids: Collection[str]) -> None:
        """Clear the faults and the warnings that have these IDs."""
        health = self.records.get(address, GpuHealth())
        cleared = [entry for entry in (*health.faults, *health.warnings) if entry.id in fault_ids]
        if not cleared:
            return
        messages = [entry.message for entry in cleared]
        log.info("cleared faults at a user's request", extra={"gpu": address, "faults": messages})
        sample = self.samples.get(address, NO_SAMPLE)
        baselines = self._checks.accept(address, {entry.kind for entry in cleared}, sample, health.baselines)
        health = replace(health, baselines=baselines)
        self.records[address] = rules.after_clear_command(health, fault_ids, sample.values, time.time())
        self._apply_last_check(address, {})
        self._update_state()

    def end_faults_after_reset(self, address: str, fault_ids: Collection[str]) -> None:
        health = self.records.get(address, GpuHealth())
        gpu = self._gpus.get(address)
        sample = self.samples.get(address, NO_SAMPLE)
        ended = rules.ended_by_reset(health, fault_ids, gpu, sample.values) if gpu else []
        if not ended:
            return
        log.info("a reset has ended faults", extra={"gpu": address, "faults": [f.message for f in ended]})
        self.records[address] = replace(
            health,
            faults=tuple(fault for fault in health.faults if fault not in ended),
            baselines=self._checks.accept(address, {fault.kind for fault in ended}, sample, health.baselines),
            cleared_at=time.time(),
        )
        self._update_state()

    def last_xid(self, address: str, partition: Partition | None = None) -> int | None:
        """Return the Xid of the GPU's newest fault, or else one that an application caused lately.

        With `partition`, leave out those that concern only another partition.
        """
        faults = [(fault.device, fault.xid) for fault in self.records.get(address, GpuHealth()).faults]
        for device, xid in reversed([*self._announcer.recent_application_xids(address), *faults]):
            placement = names.mig_placement(device or "")
            if xid and not (partition and placement and placement.key != partition.key):
                return xid
        return None

    async def close(self) -> None:
        try:
            await self.flush()
        except OSError as error:
            log.error("cannot write %s: %s", self._file.path, error.strerror)

    def _process_event(self, event: DriverEvent) -> bool:
        event = self._with_partition(event)
        address = event.address
        at = CheckTime(time.time(), self._epoch(pci.binding(self._host, address)))
        before = self.records.get(address, GpuHealth())
        if event.occurred:
            gpu = self._gpus.get(address)
            wants_recovery = self.samples.get(address, NO_SAMPLE).values.get(Measure.RECOVERY_WANTED)
            is_confirmed = bool(wants_recovery or (gpu and gpu.problem and gpu.problem.kind in _BROKEN))
            after = event_rules.after_late_event(before, event, self._config, at, is_confirmed=is_confirmed)
        else:
            after = event_rules.after_driver_event(before, event, self._config, at)
        self.records[address] = after
        if (
            before.faults != after.faults
            or before.accepted != after.accepted
            or before.awaits_recovery != after.awaits_recovery
        ):
            self._changed_by_event_at[address] = time.monotonic()
        self._update_state()
        event = replace(event, xid_class=event_rules.classify(event, self._config))
        return self._announcer.announce(event, changed_faults=before.faults != after.faults)

    def _process_gpu(self, gpu: Gpu, sample: Sample) -> None:
        address = gpu.address
        health = self.records.get(address, GpuHealth())
        previous_sample = self.samples.get(address, NO_SAMPLE)
        if gpu.vendor != health.vendor:
            if health.vendor and not gpu.on_bus:  # The slot already has another vendor's GPU.
                return
            health = gpu_health.for_vendor(health, gpu.vendor, self._epoch(gpu.pci.binding))
            self._checks.forget(address)
        gpu_id = gpu.uuid or gpu.serial
        if gpu_id:
            unconfirmed = self._unconfirmed.pop(address, None)
            if unconfirmed and unconfirmed.gpu_id == gpu_id:
                health = gpu_health.merged(unconfirmed, health)
            if gpu_id != health.gpu_id:
                health = gpu_health.for_gpu(health, gpu_id, self._epoch(gpu.pci.binding))
                self._checks.forget(address)
                previous_sample = NO_SAMPLE
        self.records[address] = health
        self.samples[address] = sample
        self._gpus[address] = gpu
        if sample.time:
            self.sampled_at[address] = sample.time
        self._apply_last_check(address, _rates(previous_sample, sample))

    def _with_partition(self, event: DriverEvent) -> DriverEvent:
        """Name the event's partition. If the last scan does not have it, the event is about the whole GPU."""
        gpu = self._gpus.get(event.address)
        ids = event.partition_ids
        if not (gpu and ids):
            return event
        partition = next((part for part in gpu.partitions if tuple(part.ids[: len(ids)]) == ids), None)
        if not partition:
            return event
        if len(ids) != len(partition.ids):
            # The event names no compute instance, so it is about every one in its GPU instance.
            partition = replace(partition, slices_used=None)
        device = names.device_name(registry.vendor_profiles()[gpu.vendor].device_name(gpu), partition)
        return replace(event, device=device, message=f"{event.message}, in the instance {partition}")

    def _warn_of_unknown_xid(self, event: DriverEvent) -> None:
        if self._is_leader and event.kind not in self._config.promote_warnings:
            effect = "it stays in service unless its driver asks for a reset"
            self.warn("GPUUnknownXid", f"GPU {event.address} had {event.message}; {effect}")

    def _apply_last_check(self, address: str, rates: Mapping[str, float]) -> None:
        """Apply the GPU's last sample, unless a driver event or a new binding has made it out of date."""
        gpu = self._gpus.get(address)
        if not gpu:
            return
        health = self.records[address]
        sample = self.samples[address]
        if sample.values and sample.time < self._changed_by_event_at.get(address, 0):
            return
        if health.faults and gpu.responsive and gpu.pci.binding != pci.binding(self._host, address):
            return
        at = CheckTime(time.time(), self._epoch(gpu.pci.binding))
        findings, baselines = self._checks.evaluate(gpu, sample, health.baselines)
        health = replace(health, baselines=baselines)
        self.records[address] = rules.after_check(
            health, gpu, sample.values, rates, self._config, at, further_findings=findings
        )
        if health.faults and self._is_leader:
            self._dismiss_harmless_xids(gpu, sample)

    def _dismiss_harmless_xids(self, gpu: Gpu, sample: Sample) -> None:
        harmless = registry.vendor_profiles()[gpu.vendor].upstream.harmless_xids
        before = self.records[gpu.address]
        after = rules.without_harmless_xids(before, harmless, sample.values, self._config)
        self.records[gpu.address] = after
        dismissed = ", ".join(f"Xid {fault.xid}" for fault in before.faults if fault not in after.faults)
        if dismissed:
            self.warn(
                "GPUFaultDismissed",
                f"GPU {gpu.address} is no longer out of service for {dismissed}: "
                "neither the built-in table nor the policy counts that as a hardware fault",
            )

    def _epoch(self, binding: int | None) -> str:
        return f"{self._boot_id}/{binding}"

    def _update_state(self) -> None:
        """Put the faults in the node's state. Save at once if they changed, and soon if anything else did."""
        promoted = self._config.promote_warnings
        faults = {}
        warnings = {}
        for address, health in self.records.items():
            if health.faults or health.warnings:
                faults[address] = health.effective_faults(promoted)
                warnings[address] = health.effective_warnings(promoted)
        faults = {address: entries for address, entries in faults.items() if entries}
        warnings = {address: entries for address, entries in warnings.items() if entries}
        if (faults, warnings) != (self._store.state.faults, self._store.state.warnings):
            self.loop.trigger()
            self._store.update(faults=faults, warnings=warnings)
        elif StoredHealth(self.records, self._unconfirmed) != self._saved:
            self.loop.trigger_after(_SAVE_DELAY_SECONDS)

    async def flush(self) -> None:
        """Store what has changed. Raise OSError if the file cannot be written."""
        async with self._saving:
            current = StoredHealth(dict(self.records), dict(self._unconfirmed))
            if self._store.state.is_leader and current != self._saved:
                self._saved = None  # A write that fails may still have changed the fallback copy.
                await asyncio.to_thread(self._file.write, current)
                self._saved = current


def _rates(before: Sample, after: Sample) -> dict[str, float]:
    """Return each value's rise per second. A counter that went down was reset, and is left out."""
    seconds = max(after.time - before.time, 1)
    rises = {name: value - before.values.get(name, value) for name, value in after.values.items()}
    return {name: rise / seconds for name, rise in rises.items() if rise > 0}
