"""Writes what is true of the node into its journal."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import agent_maintenance_mode
from gpuyard.api.physicalgpu.names import BindingMode
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.journal import APPLICATION_XID, MAX_TIME, NO_USABLE_DRIVER, UNKNOWN_MACHINE, EntryKind
from gpuyard.domain.pci import pci_id
from gpuyard.domain.physicalgpu_status import binding_mode
from gpuyard.domain.telemetry import Sample
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.kubeletplugin.allocatable.variants import desired_layouts
from gpuyard.kubeletplugin.allocations import PodInfo
from gpuyard.kubeletplugin.journal.application_faults import ApplicationFaults
from gpuyard.kubeletplugin.journal.clock import ClockCorrection, JournalClock
from gpuyard.kubeletplugin.journal.gpu_share import claims_of, partition_of, share_of_gpu
from gpuyard.kubeletplugin.journal.store import JournalStore, OpenEntries
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution
from gpuyard.kubeletplugin.state import NodeState, StateStore

log = logging.getLogger(__name__)

T = TypeVar("T")

# After a crash, the gap begins at the last of these.
_HEARTBEAT_SECONDS = 30
_HANDOVER_SECONDS = 1
_UNASKED = (UnavailableReason.NO_DRIVER, UnavailableReason.DRIVER_UNUSABLE)
# These are no fault of the card, yet its time is not free either.
_WITHHELD_FOR = {
    UnavailableReason.DRIVER_HUNG: "the driver hangs",
    UnavailableReason.FABRIC_NOT_READY: "its fabric is not up",
}
_NOT_FAULTS = (UnavailableReason.PARTITIONED, UnavailableReason.RELEASED, *_WITHHELD_FOR)


class JournalRecorder:
    def __init__(
        self,
        journal: JournalStore,
        node: StateStore,
        kubelet: ControlLoop,
        attribution: GpuAttribution,
        source: str,
        tally: UtilizationTracker,
    ) -> None:
        self._tally = tally
        self._source = source
        self._journal = journal
        self._node = node
        self._kubelet = kubelet
        self._attribution = attribution
        self._resumed, self._run = 0.0, 0
        self._confirmed: set[str] = set()
        """The slots whose card has shown itself since then. Another may have been swapped meanwhile."""
        self._thread = ThreadPoolExecutor(1, "journal")
        self._changed = asyncio.Event()
        self._closed = False
        self._samples: Mapping[str, Sample] = {}
        self._application_faults = ApplicationFaults()
        self._clock = JournalClock()
        self._correction: ClockCorrection | None = None
        self._unwatched: dict[EntryKind, float] | None = None
        """Since when, for each kind. What ended meanwhile was last known to be true then."""
        self.loop = ControlLoop(
            "journal", self._record, _HEARTBEAT_SECONDS, longest_wait=kubelet.longest_wait
        )
        node.subscribe(self.loop.trigger)

    async def read(self, id_: str, after: int, wait: float, reference: float | None = None) -> Json:
        """If there is nothing new, it waits that long for something. `reference` is the reader's time."""
        if reference and 0 < reference < MAX_TIME and self._unwatched is not None:
            self._correction = self._clock.correction(reference)
            if self._correction:
                await self.loop.run_and_wait()
        changed = self._changed
        page = await self._call(self._journal.read, id_, after, self._clock.now())
        if not (page["spans"] or page["restarted"] or self._closed):
            with suppress(TimeoutError):  # Only the agent that leads hears of changes.
                async with asyncio.timeout(wait if self._node.state.is_leader else min(wait, 1)):
                    await changed.wait()
            page = await self._call(self._journal.read, id_, after, self._clock.now())
        return page | {"now": self._clock.now() if self._clock.setting.confirmed else None}

    def record_application_fault(self, incident: DriverEvent) -> None:
        """The driver does not say whose program it was."""
        state = self._node.state
        about = {"fault": APPLICATION_XID, "xid": incident.xid, "message": incident.message}
        uses = [use for use, gpu in self._attribution.gpus_in_use(state) if gpu.address == incident.address]
        for gpu in (gpu for gpu in state.whole_gpus if gpu.address == incident.address and state.is_leader):
            if struck := incident.device and partition_of(gpu, incident.device):
                uses = [use for use in uses if (partition_of(gpu, use.device) or struck).key == struck.key]
            pods = {use.pod: state.pods.get(use.pod, PodInfo()).uid for use in uses}
            fault = _card(state, gpu) | about | {"device": incident.device}
            self._application_faults.add(fault, pods, self._clock.now())
        self.loop.trigger()

    def record_samples(self, samples: Mapping[str, Sample]) -> None:
        """After each check of the GPUs."""
        state, now = self._node.state, self._clock.now()
        if not (state.is_leader and any(state.gpus.values())):
            return
        holders = {(gpu.parent or gpu.address, use.pod) for use, gpu in self._attribution.gpus_in_use(state)}
        if self._tally.add_samples(holders, samples, now):
            self.loop.trigger()
        self._samples = samples

    async def close(self) -> None:
        if self._unwatched is not None:
            with suppress(GpuyardError, OSError):
                await self._flush()
        self._closed = True
        self._changed.set()

    async def _record(self) -> None:
        if not self._node.state.is_leader:
            return
        if self._kubelet.problem == STARTING:
            await self._kubelet.run_and_wait()
        try:
            await self._write()
        except (GpuyardError, OSError):
            self._unwatched = None
            raise

    async def _write(self) -> None:
        if self._unwatched is None:
            before = self._clock.setting.offset
            await self._call(self._journal.start_clock, self._clock)
            if abs(moved := self._clock.setting.offset - before) > _HANDOVER_SECONDS:
                self._application_faults.correct_times(lambda moment: moment + moved)
                self._tally.restart()
            now, self._correction = self._clock.now(), None
            self._resumed, self._run = await self._call(self._journal.resume, now, _HANDOVER_SECONDS)
            self._unwatched, self._confirmed = dict.fromkeys(EntryKind, self._resumed), set()
            self._announce()
        if correction := self._correction:
            await self._correct_clock(correction)
            self._unwatched = {kind: correction.corrected(at) for kind, at in self._unwatched.items()}
        state, now, unwatched = self._node.state, self._clock.now(), self._unwatched

        def end(kind: EntryKind, key: str) -> float:
            doubted = kind is EntryKind.PLACEMENT and key not in self._confirmed
            return self._resumed if doubted else unwatched.get(kind, now)

        wanted = open_entries(state, self._attribution, self._source, self._run)
        if await self._call(self._journal.record, wanted, now, end):
            self._announce()
        if faults := self._application_faults.unwritten():
            await self._call(self._journal.upsert_ended, faults, now)
            self._application_faults.mark_written(faults)
            self._announce()
        for gpu in state.whole_gpus:
            if gpu.responsive and (sample := self._samples.get(gpu.address)) and sample.values:
                versions = {"firmware": dict(gpu.firmware), "driver": gpu.driver_version}
                self._tally.note_error_counts(_card(state, gpu) | versions, sample, now)
        if revisions := self._tally.take_entries():
            await self._call(self._journal.upsert_ended, revisions, now)
            self._announce()
        self._unwatched = {kind: unwatched.get(kind, now) for kind in EntryKind if kind not in wanted}
        if EntryKind.PLACEMENT in wanted:
            self._confirmed |= {gpu.address for gpu in state.whole_gpus if _asked(gpu)}

    async def _flush(self) -> None:
        self._tally.flush(now := self._clock.now())
        revisions = [*self._tally.take_entries(), *self._application_faults.unwritten()]
        await self._call(self._journal.upsert_ended, revisions, now)
        await self._call(self._journal.record, {}, now)

    async def _correct_clock(self, correction: ClockCorrection) -> None:
        if correction.seconds:
            await self._flush()
        await self._call(self._journal.correct_clock, correction, self._clock.now())
        self._clock.setting, self._correction = correction.setting, None
        if correction.seconds:
            log.warning("the journal's clock was corrected", extra={"seconds": round(correction.seconds)})
            self._resumed = correction.corrected(self._resumed)
            self._application_faults.correct_times(correction.corrected)
            self._tally.restart()
            self._announce()

    def _announce(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, method, *arguments)


def _card(state: NodeState, gpu: Gpu) -> Json:
    identity = {"uuid": gpu.uuid, "serial": gpu.serial, "chassis": gpu.chassis_serial}
    kind = {"model": gpu.product_name, "deviceID": pci_id(gpu.pci.device_id)}
    return {"slot": gpu.address, "machine": state.machine, **identity, **kind}


def _asked(gpu: Gpu) -> bool:
    return not (gpu.problem and gpu.problem.kind in _UNASKED)


def _lacks_driver(state: NodeState, gpu: Gpu) -> bool:
    """An unusable driver counts against a card only while that driver serves another."""
    if not gpu.problem or _asked(gpu) or binding_mode(gpu) is BindingMode.PASSTHROUGH:
        return False
    serves_another = any(card.responsive for card in state.whole_gpus if card.vendor == gpu.vendor)
    return gpu.problem.kind is UnavailableReason.NO_DRIVER or not serves_another


def open_entries(
    state: NodeState, attribution: GpuAttribution, source: str, run: int
) -> dict[EntryKind, OpenEntries]:
    """A kind that cannot be told now is absent."""
    blind = {} if state.usage else {"kubelet": {"reason": "the kubelet did not list its pods"}}
    wanted: dict[EntryKind, OpenEntries] = {EntryKind.GAP: blind}
    if not state.scanned:
        return wanted

    card = partial(_card, state)
    present = [gpu for gpu in state.whole_gpus if gpu.on_bus]
    # A placement begins anew after a gap, in which the card may have been to another node and back.
    wanted[EntryKind.PLACEMENT] = {
        gpu.address: card(gpu) | {"run": run if _asked(gpu) else None} for gpu in present
    }
    wanted[EntryKind.FAULT] = {
        gpu.address: card(gpu) | {"fault": gpu.problem.kind.value, "message": gpu.problem.message}
        for gpu in state.whole_gpus
        if gpu.problem and gpu.problem.kind not in _NOT_FAULTS and not _lacks_driver(state, gpu)
        if binding_mode(gpu) is not BindingMode.PASSTHROUGH
    } | {
        f"{gpu.address} {fault.id}": card(gpu)
        | {"fault": fault.kind.value, "xid": fault.xid, "device": fault.device, "message": fault.message}
        for gpu in state.whole_gpus
        for fault in state.faults_of(gpu)
    }
    if state.cordons is not None:
        wanted[EntryKind.CORDON] = {
            gpu.address: card(gpu) | {"reason": reason}
            for gpu in state.whole_gpus
            if (reason := _withheld(state, gpu))
        }
    if state.usage:
        wanted[EntryKind.HOLD] = dict(_holds(state, attribution))
    if state.uid:
        serials = sorted({(gpu.chassis_serial or "", gpu.serial) for gpu in present if gpu.serial})
        census = {
            "machine": state.machine or UNKNOWN_MACHINE,
            "source": source,
            "serials": list(map(list, serials)),
        }
        wanted[EntryKind.CENSUS] = {"": census} if serials else {}
    return wanted


def _withheld(state: NodeState, gpu: Gpu) -> str | None:
    reasons = [cordon.reason for cordon in state.cordons_on(gpu)]
    if gpu.problem and gpu.problem.kind in _WITHHELD_FOR:
        reasons.append(_WITHHELD_FOR[gpu.problem.kind])
    if agent_maintenance_mode(state.labels, gpu.vendor):
        reasons.append("maintenance")
    return next(iter(reasons), NO_USABLE_DRIVER if _lacks_driver(state, gpu) else None)


def _holds(state: NodeState, attribution: GpuAttribution) -> Iterator[tuple[str, Json]]:
    cards = {gpu.address: gpu for gpu in state.whole_gpus}
    dialects = {dialect.vendor: dialect for dialect in attribution.dialects}
    shapes = {
        at: own for dialect in attribution.dialects for at, own in desired_layouts(state, dialect).items()
    }
    for use, gpu in attribution.gpus_in_use(state):
        pod, card = state.pods.get(use.pod, PodInfo()), cards.get(gpu.parent or "", gpu)
        holder = {"pod": use.pod, "podUID": pod.uid, "workload": pod.workload}
        device = {
            "resource": use.resource,
            "device": use.device,
            "claim": min(claims_of(state, use), default=None),
        }
        amount = {
            "portion": share_of_gpu(state, dialects[gpu.vendor], use, gpu, card, shapes.get(card.address))
        }
        yield f"{gpu.address} {use.pod} {use.device}", _card(state, card) | holder | device | amount
