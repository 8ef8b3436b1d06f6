"""Keeps the journal in step with the node's state, and answers the controller's reads of it."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.api.health import FaultKind, XidClass
from gpuyard.api.json_types import Json
from gpuyard.domain.health import DriverEvent, GpuProcess
from gpuyard.domain.journal import APPLICATION_XID, MAX_TIME, EntryKind
from gpuyard.domain.telemetry import Sample
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.kubeletplugin.allocations import PodInfo
from gpuyard.kubeletplugin.journal.application_faults import ApplicationFaults
from gpuyard.kubeletplugin.journal.clock import ClockCorrection, JournalClock
from gpuyard.kubeletplugin.journal.entries import (
    error_details,
    gpu_fields,
    open_entries,
    was_identified_by_driver,
)
from gpuyard.kubeletplugin.journal.gpu_share import partition_of, partition_shares
from gpuyard.kubeletplugin.journal.store import JournalStore
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution
from gpuyard.kubeletplugin.pods.process_owner import ProcessOwner
from gpuyard.kubeletplugin.state import NodeState, StateStore

log = logging.getLogger(__name__)

T = TypeVar("T")

# The journal notes this often that the agent is alive. After a crash, the gap begins at the last note.
_HEARTBEAT_SECONDS = 30
# One agent may hand over to the next for this long without leaving a gap.
_HANDOVER_SECONDS = 1


class JournalRecorder:
    def __init__(
        self,
        journal: JournalStore,
        store: StateStore,
        kubelet_loop: ControlLoop,
        attribution: GpuAttribution,
        source: str,
        utilization: UtilizationTracker,
        find_owner: Callable[[GpuProcess | None], ProcessOwner | None] = lambda _: None,
    ) -> None:
        """`kubelet_loop` lists the pods' devices. `source` names this agent in exported records."""
        self._journal = journal
        self._store = store
        self._kubelet_loop = kubelet_loop
        self._attribution = attribution
        self._source = source
        self._utilization = utilization
        self._find_owner = find_owner
        self._processes: dict[tuple[str, FaultKind, int | None, str | None], GpuProcess] = {}
        self._previous_run_ended = 0.0
        self._run = 0
        self._identified_slots: set[str] = set()
        """The slots whose GPU a driver has identified in this run. Any other may have had its GPU swapped."""
        self._journal_thread = ThreadPoolExecutor(1, "journal")
        self._changed = asyncio.Event()
        self._closed = False
        self._samples: Mapping[str, Sample] = {}
        self._application_faults = ApplicationFaults()
        self._clock = JournalClock()
        self._pending_correction: ClockCorrection | None = None
        self._unobserved_since: dict[EntryKind, float] | None = None
        """For each kind that is not being observed, since when. It is None until recording has resumed.

        An entry that turns out to have ended in the meantime was last known to be true at that time.
        """
        self.loop = ControlLoop(
            "journal", self._reconcile, _HEARTBEAT_SECONDS, longest_wait=kubelet_loop.longest_wait
        )
        store.subscribe(self.loop.trigger)

    async def read(
        self, journal_id: str, after: int, wait: float, controller_time: float | None = None
    ) -> Json:
        """Return the page after a cursor. If it would be empty, wait up to `wait` seconds for a change."""
        if controller_time and 0 < controller_time < MAX_TIME and self._unobserved_since is not None:
            self._pending_correction = self._clock.correction(controller_time)
            if self._pending_correction:
                await self.loop.run_and_wait()
        changed = self._changed
        page = await self._in_thread(self._journal.read, journal_id, after, self._clock.now())
        if not (page["spans"] or page["restarted"] or self._closed):
            # Only the leading agent writes the journal, so another would never be told of a change.
            seconds = wait if self._store.state.is_leader else min(wait, 1)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await changed.wait()
            page = await self._in_thread(self._journal.read, journal_id, after, self._clock.now())
        return page | {"now": self._clock.now() if self._clock.setting.confirmed else None}

    def record_driver_event(self, event: DriverEvent) -> None:
        """Note the process that a fault's entry will name, and record an application's error."""
        if event.xid_class is not XidClass.APPLICATION:
            self._note_process(event)
        # The pods that have the GPU now may not be those that had it when an old error occurred.
        elif self._store.state.is_leader and not event.occurred:
            self._record_application_fault(event)

    def record_samples(self, samples: Mapping[str, Sample]) -> None:
        """Count one health check's samples, which are by PCI address, towards the pods' busy time."""
        state = self._store.state
        if not (state.is_leader and any(state.gpus.values())):
            return
        consumers = {
            (gpu.parent or gpu.address, pod_device.pod)
            for pod_device, gpu in self._attribution.gpus_in_use(state)
        }
        if self._utilization.add_samples(consumers, samples, self._clock.now()):
            self.loop.trigger()
        self._samples = samples

    async def close(self) -> None:
        if self._unobserved_since is not None:
            with suppress(GpuyardError, OSError):
                await self._flush()
        self._closed = True
        self._changed.set()

    def _note_process(self, event: DriverEvent) -> None:
        key = (event.address, event.kind, event.xid, event.device)
        faults = self._store.state.faults
        present = {(address, *fault.key) for address in faults for fault in faults[address]}
        self._processes = {known: process for known, process in self._processes.items() if known in present}
        if event.process and key in present and key not in self._processes:
            self._processes[key] = event.process
            self.loop.trigger()
        elif not (event.process or event.is_duplicate):
            self._processes.pop(key, None)

    def _record_application_fault(self, event: DriverEvent) -> None:
        """Blame the pod of the process that the driver names, or else every pod on the GPU or partition."""
        state = self._store.state
        parents = {gpu.address: gpu.parent for gpus in state.gpus.values() for gpu in gpus}
        address = parents.get(event.address) or event.address
        gpu = next((gpu for gpu in state.whole_gpus if gpu.address == address), None)
        if not gpu:
            return
        faulty_partition = partition_of(gpu, event.device) if event.device else None
        pods = {}
        for pod_device, used_gpu in self._attribution.gpus_in_use(state):
            if used_gpu.address != event.address:
                continue
            partition = partition_of(gpu, pod_device.device)
            if faulty_partition and partition and partition.key != faulty_partition.key:
                continue
            pods[pod_device.pod] = state.pods.get(pod_device.pod, PodInfo())
        suspects = {name: pod.uid for name, pod in pods.items()}
        owner = self._find_owner(event.process) if len(pods) > 1 else None
        owner_uid = owner and owner.pod_uid
        guilty = {name: pod.uid for name, pod in pods.items() if owner_uid and pod.kubelet_uid == owner_uid}
        fault = gpu_fields(state, gpu) | {
            "fault": event.kind.value if event.xid is None else APPLICATION_XID,
            "xid": event.xid,
            "message": event.message,
            "device": event.device,
            **error_details(event.evidence, event.process),
        }
        if not event.is_duplicate:
            self._application_faults.add(fault, guilty or suspects, self._clock.now(), event.count)
        elif event.evidence:
            self._application_faults.add_details(fault, suspects, guilty or suspects)
        self.loop.trigger()

    async def _reconcile(self) -> None:
        if not self._store.state.is_leader:
            return
        if self._kubelet_loop.problem == STARTING:
            await self._kubelet_loop.run_and_wait()
        try:
            await self._write()
        except (GpuyardError, OSError):
            self._unobserved_since = None  # The next attempt resumes, perhaps with a new file.
            raise

    async def _write(self) -> None:
        if self._unobserved_since is None:
            self._unobserved_since = await self._resume()
        correction = self._pending_correction
        if correction:
            await self._correct_clock(correction)
            self._unobserved_since = {
                kind: correction.corrected(since) for kind, since in self._unobserved_since.items()
            }
        state = self._store.state
        now = self._clock.now()
        unobserved_since = self._unobserved_since

        def end_time(kind: EntryKind, key: str) -> float:
            if kind is EntryKind.PLACEMENT and key not in self._identified_slots:
                return self._previous_run_ended
            return unobserved_since.get(kind, now)

        wanted = open_entries(state, self._attribution, self._source, self._run, self._processes)
        allocations = wanted.get(EntryKind.HOLD, {})
        self._utilization.partition_shares = partition_shares(state.whole_gpus, allocations)
        if await self._in_thread(self._journal.record, wanted, now, end_time):
            self._notify_readers()
        await self._write_ended_entries(state, now)
        self._unobserved_since = {
            kind: unobserved_since.get(kind, now) for kind in EntryKind if kind not in wanted
        }
        if EntryKind.PLACEMENT in wanted:
            self._identified_slots |= {
                gpu.address for gpu in state.whole_gpus if was_identified_by_driver(gpu)
            }

    async def _resume(self) -> dict[EntryKind, float]:
        """Take up the journal where it was last written, and return since when each kind is unobserved."""
        offset_before = self._clock.setting.offset
        await self._in_thread(self._journal.start_clock, self._clock)
        clock_change = self._clock.setting.offset - offset_before
        if abs(clock_change) > _HANDOVER_SECONDS:
            self._application_faults.correct_times(lambda moment: moment + clock_change)
            self._utilization.restart()
        self._pending_correction = None
        self._previous_run_ended, self._run = await self._in_thread(
            self._journal.resume, self._clock.now(), _HANDOVER_SECONDS
        )
        self._identified_slots = set()
        self._notify_readers()
        return dict.fromkeys(EntryKind, self._previous_run_ended)

    async def _write_ended_entries(self, state: NodeState, now: float) -> None:
        """Write the applications' faults, the pods' busy time and the GPUs' error counts."""
        faults = self._application_faults.unwritten()
        if faults:
            await self._in_thread(self._journal.upsert_ended, faults, now)
            self._application_faults.mark_written(faults)
            self._notify_readers()
        for gpu in state.whole_gpus:
            sample = self._samples.get(gpu.address)
            if gpu.responsive and sample and sample.values:
                versions = {"firmware": dict(gpu.firmware), "driver": gpu.driver_version}
                self._utilization.note_error_counts(gpu_fields(state, gpu) | versions, sample, now)
        entries = self._utilization.take_entries()
        if entries:
            await self._in_thread(self._journal.upsert_ended, entries, now)
            self._notify_readers()

    async def _flush(self) -> None:
        now = self._clock.now()
        self._utilization.flush(now)
        entries = [*self._utilization.take_entries(), *self._application_faults.unwritten()]
        await self._in_thread(self._journal.upsert_ended, entries, now)
        await self._in_thread(self._journal.record, {}, now)

    async def _correct_clock(self, correction: ClockCorrection) -> None:
        if correction.seconds:
            await self._flush()
        await self._in_thread(self._journal.correct_clock, correction, self._clock.now())
        self._clock.setting = correction.setting
        self._pending_correction = None
        if correction.seconds:
            log.warning("the journal's clock was corrected", extra={"seconds": round(correction.seconds)})
            self._previous_run_ended = correction.corrected(self._previous_run_ended)
            self._application_faults.correct_times(correction.corrected)
            self._utilization.restart()
            self._notify_readers()

    def _notify_readers(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _in_thread(self, method: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._journal_thread, method, *arguments)
