"""Records an Event when a GPU gets a warning, becomes unavailable or available again, or is replaced."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuyard.api.health import FaultKind
from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import allowed_gpus, stale_claims_by_gpu, taints, withheld_gpus
from gpuyard.kubeletplugin.discovery.identity_cache import IdentityCache
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.runtime.events import EventRecorder
from gpuyard.vendors.profile import VendorProfile

log = logging.getLogger(__name__)

_NORMAL_REASONS = ("GPUCordoned", "GPUReleased")


class _Unavailable(NamedTuple):
    reason: str
    message: str


def summary(state: NodeState, profile: VendorProfile) -> list[str]:
    """Return a line with one vendor's counts, and then a line for each GPU that is not advertised."""
    gpus = state.gpus.get(profile.vendor)
    if not gpus:
        return []
    # Any pod can read this on /readyz, so it does not say whose pod a GPU is withheld for.
    unavailable = _unavailable_gpus(state, profile, name_consumers=False)
    return [f"{profile.vendor}: {_counts(state, gpus)}", *(entry.message for entry in unavailable.values())]


class GpuEventReporter:
    def __init__(
        self,
        store: StateStore,
        events: EventRecorder,
        profiles: Collection[VendorProfile],
        identities: IdentityCache,
    ) -> None:
        self._store = store
        self._events = events
        self._profiles = profiles
        self._identities = identities
        self._inherited_faults = {fault.id for faults in store.state.faults.values() for fault in faults}
        self._reported_counts: dict[str, str] = {}
        self._reported_unavailable: dict[str, dict[str, _Unavailable]] = {}
        self._reported_warnings = {entry.id for entries in store.state.warnings.values() for entry in entries}
        self.loop = ControlLoop("reports", self._report, None)
        store.subscribe(self.loop.trigger)

    async def _report(self) -> None:
        state = self._store.state
        if not state.is_leader:
            return
        for profile in self._profiles:
            if state.mode and profile.vendor in state.gpus:
                self._report_availability(state, profile)
        if state.scanned:
            self._report_warnings(state)
        for old, new in await asyncio.to_thread(self._identities.update, state.gpus):
            self._events.normal("GPUReplaced", f"{_describe(old)} was replaced by {_describe(new)}")

    def _report_warnings(self, state: NodeState) -> None:
        warnings = [(gpu, warning) for gpu in state.whole_gpus for warning in state.warnings_of(gpu)]
        for gpu, warning in warnings:
            # The monitor reports an unknown Xid, which has an Event of its own.
            if warning.id not in self._reported_warnings and warning.kind is not FaultKind.XID:
                self._events.warning("GPUWarning", f"{_describe(gpu)} has a warning: {warning.message}")
        self._reported_warnings = {warning.id for _, warning in warnings}

    def _report_availability(self, state: NodeState, profile: VendorProfile) -> None:
        vendor = profile.vendor
        counts = _counts(state, state.gpus[vendor])
        if counts != self._reported_counts.get(vendor):
            log.info("%s: %s", vendor, counts)
        unavailable = _unavailable_gpus(state, profile)
        reported = self._reported_unavailable.get(vendor, {})
        for gpu in state.gpus[vendor]:
            entry = unavailable.get(gpu.address)
            if entry == reported.get(gpu.address):
                continue
            faults = state.faults_of(gpu)
            if not entry:
                self._events.normal("GPUAvailable", f"{_describe(gpu)} is advertised again")
            elif faults and faults[0].id in self._inherited_faults:  # An earlier agent recorded the Event.
                log.warning("%s", entry.message)
            else:
                record = self._events.normal if entry.reason in _NORMAL_REASONS else self._events.warning
                record(entry.reason, f"{entry.message} ({vendor}: {counts})")
        self._reported_counts[vendor] = counts
        self._reported_unavailable[vendor] = unavailable


def _counts(state: NodeState, gpus: Sequence[Gpu]) -> str:
    on_bus = sum(gpu.on_bus for gpu in gpus)
    usable = sum(any(not taints(state, device) for device in variants.existing_devices(gpu)) for gpu in gpus)
    return f"{on_bus} on the bus, {usable} usable"


def _unavailable_gpus(
    state: NodeState, profile: VendorProfile, *, name_consumers: bool = True
) -> dict[str, _Unavailable]:
    """Return why each GPU is not advertised, by PCI address."""
    withheld = withheld_gpus(state, profile)
    stale = stale_claims_by_gpu(state, profile)

    def explain(gpu: Gpu) -> _Unavailable | None:
        # Only the first fault is reported, since one fault often brings others after it. The kernel logs a
        # fault for every lost GPU, which must not hide the loss.
        is_lost = gpu.problem is not None and gpu.problem.kind is UnavailableReason.LOST
        if (faults := state.faults_of(gpu)) and not is_lost:
            return _Unavailable("GPUUnhealthy", f"{_describe(gpu)} is unhealthy: {faults[0].message}")
        if gpu.problem and not _is_advertised_as_variant(state, profile, gpu):
            kind = gpu.problem.kind
            return _Unavailable(f"GPU{kind}", f"{_describe(gpu)} is {kind}: {gpu.problem.message}")
        if state.mode is Mode.NONE:
            return None
        if cordons := state.cordons_on(gpu):
            return _Unavailable("GPUCordoned", f"{_describe(gpu)} is cordoned by {cordons[0].name}")
        if gpu.address in withheld:
            consumer = withheld[gpu.address] if name_consumers else "a pod that got it another way"
            return _Unavailable("GPUWithheld", f"{_describe(gpu)} is withheld for {consumer}")
        if gpu.address in stale:
            claim = stale[gpu.address] if name_consumers else "a claim"
            why = f"{claim} is no longer allocated to it, but the kubelet has not released it"
            return _Unavailable("GPUWithheld", f"{_describe(gpu)} is withheld: {why}")
        return None

    explained = {gpu.address: explain(gpu) for gpu in allowed_gpus(state, profile)}
    return {address: entry for address, entry in explained.items() if entry}


def _is_advertised_as_variant(state: NodeState, profile: VendorProfile, gpu: Gpu) -> bool:
    """Return whether pods get the GPU's partitions or its VFIO device in place of the whole GPU."""
    is_partitioned = gpu.responsive and gpu.partitioning and (gpu.partitions or gpu.partitioning.functions)
    return bool(is_partitioned or gpu.pci.on_vfio or variants.is_on_demand(state, profile, gpu))


def _describe(gpu: Gpu) -> str:
    serial = f"serial {gpu.serial}" if gpu.serial else None
    details = ", ".join(filter(None, (gpu.product_name, serial, gpu.uuid)))
    return f"GPU {gpu.address} ({details})" if details else f"GPU {gpu.address}"
