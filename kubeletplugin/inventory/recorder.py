"""Writes what is true of the node into its journal."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu, Trouble, pci_id
from gpuyard.api.health import Incident
from gpuyard.api.journal import APPLICATION_XID, UNKNOWN_MACHINE, SpanKind
from gpuyard.api.lifecycle.names import restraint
from gpuyard.api.physical.facts import binding_mode
from gpuyard.api.physical.names import BindingMode
from gpuyard.api.telemetry import Sample
from gpuyard.daemon.chore import STARTING, Chore
from gpuyard.kubeletplugin.holds import Pod
from gpuyard.kubeletplugin.inventory.journal import Journal, Json, Spans
from gpuyard.kubeletplugin.inventory.portions import claims_of, portion
from gpuyard.kubeletplugin.inventory.tally import Tally
from gpuyard.kubeletplugin.inventory.usage import Attribution
from gpuyard.kubeletplugin.partitions.forms import shapes_of
from gpuyard.kubeletplugin.state import Node, NodeState

T = TypeVar("T")

# After a crash, the gap begins at the last of these.
_HEARTBEAT_SECONDS = 30
_HANDOVER_SECONDS = 1
_MAX_MOMENTS = 1000
_UNASKED = (Trouble.NO_DRIVER, Trouble.DRIVER_UNUSABLE)


class Recorder:
    def __init__(
        self,
        journal: Journal,
        node: Node,
        kubelet: Chore,
        attribution: Attribution,
        source: str,
        tally: Tally,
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
        self._moments: deque[tuple[SpanKind, float, Json]] = deque(maxlen=_MAX_MOMENTS)
        self._unwatched: dict[SpanKind, float] | None = None
        """Since when, for each kind. What ended meanwhile was last known to be true then."""
        self.chore = Chore("journal", self._record, _HEARTBEAT_SECONDS, waits=kubelet.waits)
        node.listen(self.chore.wake)

    async def read(self, id_: str, after: int, wait: float) -> Json:
        """If there is nothing new, it waits that long for something."""
        changed = self._changed
        page = await self._call(self._journal.read, id_, after, time.time())
        if page["spans"] or page["restarted"] or self._closed:
            return page
        with suppress(TimeoutError):  # Only the agent that leads hears of changes.
            async with asyncio.timeout(wait if self._node.state.leading else min(wait, 1)):
                await changed.wait()
        return await self._call(self._journal.read, id_, after, time.time())

    def blame_holders(self, incident: Incident) -> None:
        """The driver does not say whose program it was."""
        state, now = self._node.state, time.time()
        pods = {use.pod for use, gpu in self._attribution.held(state) if gpu.address == incident.address}
        about = {"fault": APPLICATION_XID, "xid": incident.xid, "message": incident.message}
        for gpu in (gpu for gpu in state.cards if gpu.address == incident.address and state.leading):
            for pod in sorted(pods) or [""]:
                holder = {"pod": pod or None, "podUID": state.pods.get(pod, Pod()).uid}
                self._moments.append((SpanKind.FAULT, now, _card(state, gpu) | about | holder))
        self.chore.wake()

    def count(self, samples: Mapping[str, Sample]) -> None:
        """After each check of the GPUs."""
        state, now = self._node.state, time.time()
        if not (state.leading and any(state.gpus.values())):
            return
        holders = {(gpu.parent or gpu.address, use.pod) for use, gpu in self._attribution.held(state)}
        if self._tally.count(holders, samples, now):
            self.chore.wake()
        self._samples = samples

    async def close(self) -> None:
        if self._unwatched is not None:
            with suppress(GpuyardError, OSError):
                self._tally.flush(time.time())
                await self._call(self._journal.revise, self._tally.take(), time.time())
                await self._call(self._journal.record, {}, time.time())
        self._closed = True
        self._changed.set()

    async def _record(self) -> None:
        if not self._node.state.leading:
            return
        if self._kubelet.problem == STARTING:
            await self._kubelet.fresh()
        try:
            await self._write()
        except (GpuyardError, OSError):
            self._unwatched = None
            raise

    async def _write(self) -> None:
        if self._unwatched is None:
            self._resumed, self._run = await self._call(self._journal.resume, time.time(), _HANDOVER_SECONDS)
            self._unwatched, self._confirmed = dict.fromkeys(SpanKind, self._resumed), set()
            self._announce()
        state, now, unwatched = self._node.state, time.time(), self._unwatched

        def end(kind: SpanKind, key: str) -> float:
            doubted = kind is SpanKind.PLACEMENT and key not in self._confirmed
            return self._resumed if doubted else unwatched.get(kind, now)

        wanted = spans(state, self._attribution, self._source, self._run)
        if await self._call(self._journal.record, wanted, now, end):
            self._announce()
        if moments := list(self._moments):
            self._moments.clear()
            await self._call(self._journal.note, moments, now)
            self._announce()
        for gpu in state.cards:
            if gpu.answers and (sample := self._samples.get(gpu.address)) and sample.values:
                versions = {"firmware": dict(gpu.firmware), "driver": gpu.driver_version}
                self._tally.inspect(_card(state, gpu) | versions, sample, now)
        if revisions := self._tally.take():
            await self._call(self._journal.revise, revisions, now)
            self._announce()
        self._unwatched = {kind: unwatched.get(kind, now) for kind in SpanKind if kind not in wanted}
        if SpanKind.PLACEMENT in wanted:
            self._confirmed |= {gpu.address for gpu in state.cards if _asked(gpu)}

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


def spans(state: NodeState, attribution: Attribution, source: str, run: int) -> dict[SpanKind, Spans]:
    """A kind that cannot be told now is absent."""
    blind = {} if state.usage else {"kubelet": {"reason": "the kubelet did not list its pods"}}
    wanted: dict[SpanKind, Spans] = {SpanKind.GAP: blind}
    if not state.scanned:
        return wanted

    card = partial(_card, state)
    present = [gpu for gpu in state.cards if gpu.on_bus]
    # A placement begins anew after a gap, in which the card may have been to another node and back.
    wanted[SpanKind.PLACEMENT] = {
        gpu.address: card(gpu) | {"run": run if _asked(gpu) else None} for gpu in present
    }
    wanted[SpanKind.FAULT] = {
        gpu.address: card(gpu) | {"fault": gpu.problem.kind.value, "message": gpu.problem.message}
        for gpu in state.cards
        if gpu.problem and gpu.problem.kind not in (Trouble.PARTITIONED, Trouble.RELEASED)
        if binding_mode(gpu) is not BindingMode.PASSTHROUGH
    } | {
        f"{gpu.address} {fault.id}": card(gpu)
        | {"fault": fault.kind.value, "xid": fault.xid, "message": fault.message}
        for gpu in state.cards
        for fault in state.faults_of(gpu)
    }
    if state.cordons is not None:
        wanted[SpanKind.CORDON] = {
            gpu.address: card(gpu) | {"reason": reason}
            for gpu in state.cards
            if (reason := _withheld(state, gpu))
        }
    if state.usage:
        wanted[SpanKind.HOLD] = dict(_holds(state, attribution))
    if state.uid:
        serials = sorted({(gpu.chassis_serial or "", gpu.serial) for gpu in present if gpu.serial})
        census = {
            "machine": state.machine or UNKNOWN_MACHINE,
            "source": source,
            "serials": list(map(list, serials)),
        }
        wanted[SpanKind.CENSUS] = {"": census} if serials else {}
    return wanted


def _withheld(state: NodeState, gpu: Gpu) -> str | None:
    reasons = [cordon.reason for cordon in state.cordons_on(gpu)]
    return next(iter(reasons), "maintenance" if restraint(state.labels, gpu.vendor) else None)


def _holds(state: NodeState, attribution: Attribution) -> Iterator[tuple[str, Json]]:
    cards = {gpu.address: gpu for gpu in state.cards}
    shapes = {at: own for dialect in attribution.dialects for at, own in shapes_of(state, dialect).items()}
    for use, gpu in attribution.held(state):
        pod, card = state.pods.get(use.pod, Pod()), cards.get(gpu.parent or "", gpu)
        sharing = shapes[card.address].sharing if card.address in shapes else None
        holder = {"pod": use.pod, "podUID": pod.uid, "workload": pod.workload}
        device = {
            "resource": use.resource,
            "device": use.device,
            "claim": min(claims_of(state, use), default=None),
        }
        amount = {"portion": portion(state, use, gpu, card, sharing)}
        yield f"{gpu.address} {use.pod} {use.device}", _card(state, card) | holder | device | amount
