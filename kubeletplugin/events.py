"""Tells the operator what happens to the node's GPUs, and saves who they are."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import allowed_gpus, stale_claims_by_gpu, taints, withheld_gpus
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.runtime.events import EventRecorder
from gpuyard.vendors.profile import VendorProfile

log = logging.getLogger(__name__)


def summary(state: NodeState, dialect: VendorProfile) -> list[str]:
    """One vendor in a line, then a line for each GPU that is not on offer."""
    gpus = state.gpus.get(dialect.vendor)
    if not gpus:
        return []
    # Any pod can read this, so it does not say whose pod a GPU is withheld for.
    exceptions = _unavailable_gpus(state, dialect, name_holders=False).values()
    return [f"{dialect.vendor}: {_counts(state, gpus)}", *(text for _, text in exceptions)]


class GpuEventReporter:
    def __init__(
        self,
        path: Path,
        node: StateStore,
        events: EventRecorder,
        dialects: Collection[VendorProfile],
        machine: Collection[str] = (),
    ) -> None:
        self._machine = machine
        self._has_saved = False
        self._path = path
        self._node = node
        self._events = events
        self._dialects = dialects
        self._began = time.time()
        self._counts: dict[str, str] = {}
        self._exceptions: dict[str, dict[str, tuple[str, str]]] = {}

    async def report(self) -> None:
        state = self._node.state
        if state.is_leader:
            for dialect in self._dialects:
                if state.mode and dialect.vendor in state.gpus:
                    self._announce(state, dialect)
            await asyncio.to_thread(self._remember, state)

    def _announce(self, state: NodeState, dialect: VendorProfile) -> None:
        vendor, gpus = dialect.vendor, state.gpus[dialect.vendor]
        counts, now, before = (
            _counts(state, gpus),
            _unavailable_gpus(state, dialect),
            self._exceptions.get(vendor, {}),
        )
        if counts != self._counts.get(vendor):
            log.info("%s: %s", vendor, counts)
        for gpu in gpus:
            if gpu.address in now and now[gpu.address] != before.get(gpu.address):
                reason, text = now[gpu.address]
                faults = state.faults_of(gpu)
                if faults and faults[0].since < self._began:  # An earlier agent has had its Event.
                    log.warning("%s", text)
                else:
                    say = (
                        self._events.normal
                        if reason in ("GPUCordoned", "GPUReleased")
                        else self._events.warning
                    )
                    say(reason, f"{text} ({vendor}: {counts})")
            elif gpu.address in before and gpu.address not in now:
                self._events.normal("GPUAvailable", f"{_describe(gpu)} is on offer again")
        self._counts[vendor], self._exceptions[vendor] = counts, now

    def _remember(self, state: NodeState) -> None:
        saved = {gpu.address: gpu for gpu in identity_cache.load(self._path, self._node.name, self._machine)}
        current = {address: gpu for address, gpu in saved.items() if gpu.vendor not in state.gpus}
        current |= {
            g.address: identity_cache.identity(g)
            for own in state.gpus.values()
            for g in own
            if g.type == "gpu"
        }
        if current != saved or (current and not self._has_saved):  # The first save notes the machine's IDs.
            identity_cache.save(self._path, self._node.name, current.values(), self._machine)
            self._has_saved = True
            for address in saved.keys() & current.keys():
                if identity_cache.is_replacement(old := saved[address], new := current[address]):
                    self._events.normal("GPUReplaced", f"{_describe(old)} was replaced by {_describe(new)}")


def _counts(state: NodeState, gpus: Sequence[Gpu]) -> str:
    on_bus = sum(gpu.on_bus for gpu in gpus)
    usable = sum(any(not taints(state, device) for device in variants.existing_devices(gpu)) for gpu in gpus)
    return f"{on_bus} on the bus, {usable} usable"


def _unavailable_gpus(
    state: NodeState, dialect: VendorProfile, *, name_holders: bool = True
) -> dict[str, tuple[str, str]]:
    """An Event's reason and message, by address."""
    withheld, stale, found = withheld_gpus(state, dialect), stale_claims_by_gpu(state, dialect), {}
    for gpu in allowed_gpus(state, dialect):
        # The first fault only: one that brings others after it is still one piece of news.
        if faults := state.faults_of(gpu):
            found[gpu.address] = "GPUUnhealthy", f"{_describe(gpu)} is unhealthy: {faults[0].message}"
        elif (problem := gpu.problem) and not _is_advertised_as_variant(state, dialect, gpu):
            found[gpu.address] = (
                f"GPU{problem.kind}",
                f"{_describe(gpu)} is {problem.kind}: {problem.message}",
            )
        elif (cordons := state.cordons_on(gpu)) and state.mode is not Mode.NONE:
            found[gpu.address] = "GPUCordoned", f"{_describe(gpu)} is cordoned by {cordons[0].name}"
        elif gpu.address in withheld and state.mode is not Mode.NONE:
            holder = withheld[gpu.address] if name_holders else "a pod that got it another way"
            found[gpu.address] = "GPUWithheld", f"{_describe(gpu)} is withheld for {holder}"
        elif gpu.address in stale and state.mode is not Mode.NONE:
            claim = stale[gpu.address] if name_holders else "a claim"
            why = f"{claim} is no longer allocated to it, but the kubelet has not released it"
            found[gpu.address] = "GPUWithheld", f"{_describe(gpu)} is withheld: {why}"
    return found


def _is_advertised_as_variant(state: NodeState, dialect: VendorProfile, gpu: Gpu) -> bool:
    divided = gpu.responsive and gpu.partitioning and (gpu.partitions or gpu.partitioning.functions)
    return bool(divided or gpu.pci.on_vfio or variants.is_on_demand(state, dialect, gpu))


def _describe(gpu: Gpu) -> str:
    known = ", ".join(filter(None, (gpu.product_name, gpu.serial and f"serial {gpu.serial}", gpu.uuid)))
    return f"GPU {gpu.address}" + (f" ({known})" if known else "")
