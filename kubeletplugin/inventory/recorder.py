"""Writes what is true of the node into its journal."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu, Trouble, pci_id
from gpuyard.api.journal import UNKNOWN_MACHINE, SpanKind
from gpuyard.api.physical.facts import binding_mode
from gpuyard.api.physical.names import BindingMode
from gpuyard.daemon.chore import STARTING, Chore
from gpuyard.kubeletplugin.holds import Pod
from gpuyard.kubeletplugin.inventory.journal import Journal, Json, Spans
from gpuyard.kubeletplugin.inventory.usage import Attribution
from gpuyard.kubeletplugin.state import Node, NodeState

T = TypeVar("T")

# After a crash, the gap begins at the last of these.
_HEARTBEAT_SECONDS = 30
_HANDOVER_SECONDS = 1
_UNASKED = (Trouble.NO_DRIVER, Trouble.DRIVER_UNUSABLE)


class Recorder:
    def __init__(
        self, journal: Journal, node: Node, kubelet: Chore, attribution: Attribution, source: str
    ) -> None:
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

    async def close(self) -> None:
        if self._unwatched is not None:
            with suppress(GpuyardError, OSError):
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
        self._unwatched = {kind: unwatched.get(kind, now) for kind in SpanKind if kind not in wanted}
        if SpanKind.PLACEMENT in wanted:
            self._confirmed |= {gpu.address for gpu in state.cards if _asked(gpu)}

    def _announce(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, method, *arguments)


def _asked(gpu: Gpu) -> bool:
    return not (gpu.problem and gpu.problem.kind in _UNASKED)


def spans(state: NodeState, attribution: Attribution, source: str, run: int) -> dict[SpanKind, Spans]:
    """A kind that cannot be told now is absent."""
    blind = {} if state.usage else {"kubelet": {"reason": "the kubelet did not list its pods"}}
    wanted: dict[SpanKind, Spans] = {SpanKind.GAP: blind}
    if not state.scanned:
        return wanted

    def card(gpu: Gpu) -> Json:
        identity = {"uuid": gpu.uuid, "serial": gpu.serial, "chassis": gpu.chassis_serial}
        kind = {"model": gpu.product_name, "deviceID": pci_id(gpu.pci.device_id)}
        return {"slot": gpu.address, "machine": state.machine, **identity, **kind}

    present = [gpu for gpu in state.cards if gpu.on_bus]
    # A placement begins anew after a gap, in which the card may have been to another node and back.
    wanted[SpanKind.PLACEMENT] = {
        gpu.address: card(gpu) | {"run": run if _asked(gpu) else None} for gpu in present
    }
    wanted[SpanKind.FAULT] = {
        gpu.address: card(gpu) | {"fault": gpu.problem.kind.value, "message": gpu.problem.message}
        for gpu in state.cards
        if gpu.problem and gpu.problem.kind is not Trouble.PARTITIONED
        if binding_mode(gpu) is not BindingMode.PASSTHROUGH
    }
    if state.usage:
        wanted[SpanKind.HOLD] = {
            f"{gpu.address} {use.pod} {use.device}": card(gpu)
            | {"pod": use.pod, "podUID": pod.uid, "workload": pod.workload}
            | {"resource": use.resource, "device": use.device}
            for use, gpu in attribution.held(state)
            for pod in [state.pods.get(use.pod, Pod())]
        }
    if state.uid:
        serials = sorted({(gpu.chassis_serial or "", gpu.serial) for gpu in present if gpu.serial})
        census = {
            "machine": state.machine or UNKNOWN_MACHINE,
            "source": source,
            "serials": list(map(list, serials)),
        }
        wanted[SpanKind.CENSUS] = {"": census} if serials else {}
    return wanted
