"""One vendor's GPUs: kept current in the node's state, and turned into container edits."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from gpuyard.api.errors import GpuyardError
from gpuyard.api.maintenance import AgentMaintenanceMode, agent_maintenance_mode
from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.partitions import names
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocations import PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.kubeletplugin.storage.marker_files import MarkerFiles
from gpuyard.kubeletplugin.storage.undo_log import DeviceMutation, MutationKind, UndoLog
from gpuyard.vendors import registry
from gpuyard.vendors.hardware import pci, vfio
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.reset import SupportsReset
from gpuyard.vendors.scan_options import AdapterWithScanOptions, ScanOptions

log = logging.getLogger(__name__)

# Each call of a scan has its own deadline. Many slow or hung ones do not make the agent stuck.
_SCAN_TIMEOUTS = 200
# The driver cannot be unloaded during a check, so an observer makes only every sixth, down to two a minute.
_OBSERVER_CHECKS = 6
_OBSERVER_SECONDS = 30
_RESCAN_SECONDS = 10


class VendorHardware:
    def __init__(
        self,
        settings: Settings,
        node: StateStore,
        dialect: VendorProfile,
        monitor: HealthMonitor,
        remembered: Sequence[Gpu],
    ) -> None:
        self.profile = dialect
        self.backend = registry.hardware_backend(
            dialect.vendor, replace(settings.host, may_load_modules=True), self._on_driver_event
        )
        self.undo_log = UndoLog(settings.state_dir, dialect.driver)
        self._monitor = monitor
        self._host = settings.host
        self._node = node
        self._gpus = [gpu for gpu in remembered if gpu.vendor == dialect.vendor]
        self._by_name: dict[str, Gpu] = {}
        waits = settings.host.driver_timeout * _SCAN_TIMEOUTS
        self.loop = ControlLoop(f"{dialect.vendor} scan", self._scan, settings.scan_interval, waits)
        self._released = MarkerFiles(settings.state_dir / "released")
        self._nodes_seen: set[str] = set()
        self._check_interval = settings.config.check_interval_seconds
        self._scan_interval = settings.scan_interval
        self._checked_at = float("-inf")
        node.subscribe(self.loop.trigger, lambda state: (self._is_release_requested(state), state.observing))

    async def find_devices(self, devices: Sequence[str]) -> list[Gpu]:
        """The last scan serves, with no call into a driver, while it is good and still true."""
        with suppress(GpuyardError):
            return list(map(self.lookup_device, devices))
        await self._read_again(devices)
        return list(map(self.lookup_device, devices))

    async def find_on_bus(self, name: str) -> Gpu | None:
        """The card as it is bound now; None if the bus has none of that name."""
        card = self._by_name.get(name)
        if not (card and card.responsive and pci.binding(self._host, card.address) == card.pci.binding):
            await self._read_again([name])
        self._require_scan()
        return card if (card := self._by_name.get(name)) and card.on_bus else None

    def usable_device(self, device: PreparedDevice) -> Gpu:
        gpu = self.lookup_device(device.name)
        if device.vfio and not gpu.pci.on_vfio:
            raise GpuyardError(f"{device.name} is not bound to VFIO")
        if gpu.problem and not (device.vfio or (device.admin and gpu.responsive)):
            raise GpuyardError(f"{device.name} cannot be used: {gpu.problem.message}")
        if gpu.partition and not gpu.partition.uuid:
            raise GpuyardError(f"{device.name} does not exist")
        return gpu

    def lookup_device(self, name: str) -> Gpu:
        """It may be a partition that has not been made, or a card that is partitioned or has no driver."""
        self._require_scan()
        gpu = card = self._by_name.get(name) or self._by_name.get(names.gpu_name_of(name))
        is_part = name not in self._by_name and names.mig_placement(name)
        if (
            card
            and card.problem
            and not card.responsive
            and (is_part or card.problem.kind is not UnavailableReason.NO_DRIVER)
        ):
            raise GpuyardError(f"{name} cannot be used: {card.problem.message}")
        if card and is_part:
            gpu = variants.partition_by_name(card, self.profile, names.base_name(name))
        if not gpu:
            raise GpuyardError(
                f"this node has no GPU named {name}; if another driver named it, recreate the claim"
            )
        if pci.binding(self._host, gpu.address) != gpu.pci.binding:
            raise GpuyardError(f"{name} was rebound, and has not been rediscovered yet")
        return gpu

    async def repartition(self, address: str, change: PartitionChange) -> Gpu:
        """The card as it then is."""
        await self._change(self.backend.repartition(self._gpu_at(address), change))
        return self._gpu_at(address)

    async def reset(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Resets these cards together, and returns them as they then are."""
        if not isinstance(self.backend, SupportsReset):
            raise GpuyardError(f"the adapter for {self.profile.vendor} cannot reset a GPU")
        try:
            await self._change(self.backend.reset(gpus), closes_driver=True)
        except GpuyardError:
            await self._read_again([self.profile.device_name(gpu) for gpu in gpus])
            raise
        return [self._gpu_at(gpu.address) for gpu in gpus]

    async def bind_to_vfio(self, address: str) -> None:
        await self._change(self.backend.bind_to_vfio(self._gpu_at(address)), closes_driver=True)

    async def rebind_to_host(self, address: str, driver: str | None) -> None:
        await self._change(self.backend.rebind_to_host(self._gpu_at(address), driver), closes_driver=True)

    def mark_undone(self, alteration: DeviceMutation) -> None:
        self.undo_log.remove(alteration)
        self._update_state(self._gpus)

    def device_node_owners(self) -> dict[str, str]:
        parts = [own for card in self._gpus if card.partitions for own in variants.existing_devices(card)]
        owners = {
            node: self.profile.device_name(p) for p in parts if p.partition for node in p.partition.nodes
        }
        return owners | {node: name for name, gpu in self._by_name.items() for node in gpu.nodes}

    def forget(self, address: str) -> None:
        self._update_state([gpu for gpu in self._gpus if gpu.on_bus or gpu.address != address])

    def on_uevent(self, uevent: Mapping[str, str]) -> None:
        self.backend.handle_uevent(uevent)
        self.loop.trigger()

    def _on_driver_event(self, incident: DriverEvent) -> None:
        if self._monitor.process_driver_event(incident):
            self._checked_at = float("-inf")  # The next check shows whether the driver wants a reset for it.
            self.loop.trigger()

    async def _scan(self) -> None:
        # A vendor that is left to its own stack is not even looked at: that would keep its driver open.
        wanted = self.profile.vendor in self._node.state.config.vendors
        if not wanted:
            self._update_state([])
        elif self._must_release_driver():
            self._checked_at = float("-inf")
            self._apply_scan(await self.backend.release_driver())
        elif isinstance(self.backend, AdapterWithScanOptions):
            self._apply_scan(await self.backend.scan_with(self._next_scan_options()))
        else:
            self._apply_scan(await self.backend.scan())

    def _next_scan_options(self) -> ScanOptions:
        observing, interval = self._node.state.observing, self._check_interval
        if observing:
            interval = max(interval, min(interval * _OBSERVER_CHECKS, _OBSERVER_SECONDS))
        if interval <= self._scan_interval:
            return ScanOptions(observing=observing)
        now = time.monotonic()
        if measuring := now >= self._checked_at + interval:
            self._checked_at = now
        self.loop.trigger_after(self._checked_at + interval - now)
        return ScanOptions(measuring, observing)

    def processes_using_driver(self) -> dict[int, str]:
        """The processes that would keep the driver from being replaced. It blocks."""
        own = self.profile.upstream.driver_process_pattern
        found = vfio.processes_using(
            self._host, {*self._nodes_seen, *(node for gpu in self._gpus for node in gpu.nodes)}
        )
        return {pid: name for pid, name in found.items() if not (own and re.fullmatch(own, name))}

    def _must_release_driver(self) -> bool:
        """It is noted on disk, so that an agent that starts meanwhile does not open the driver unasked."""
        noted, asked = (
            bool(self._released.names(self.profile.driver)),
            self._is_release_requested(self._node.state),
        )
        if asked is None:
            return noted
        if asked != noted:
            if asked and (label := self._vendor_operator_label(self._node.state)):
                log.info("letting go of the %s driver while the node has %s", self.profile.vendor, label)
            (self._released.mark if asked else self._released.unmark)(self.profile.driver, "")
        return asked

    def _is_release_requested(self, state: NodeState) -> bool | None:
        if not state.mode:
            return None
        is_released = (
            agent_maintenance_mode(state.labels, self.profile.vendor) is AgentMaintenanceMode.RELEASED
        )
        return is_released or bool(self._vendor_operator_label(state))

    def _vendor_operator_label(self, state: NodeState) -> str | None:
        """Returns the label by which the vendor's operator says that it needs the driver unused.

        A label that a removed operator left must not withdraw GPUs, so only an observer heeds a pause.
        """
        stack = self.profile.upstream
        patterns = (stack.upgrade_label_pattern, stack.pause_label_pattern if state.observing else "")
        labels = map("=".join, state.labels.items()) if any(patterns) else ()
        return next((label for label in labels if any(re.fullmatch(p, label) for p in patterns if p)), None)

    def container_edits(self, hold: PreparedClaim, device: PreparedDevice, gpu: Gpu) -> ContainerEdits:
        if device.vfio:
            return ContainerEdits(vfio.nodes(self._host, gpu, device.vfio))
        own = self.backend.device_edits(gpu, admin=device.admin)
        if device.mps is None or not self.backend.mps_daemons:
            return own
        more = self.backend.mps_daemons.edits(hold.uid, device.mps)
        return ContainerEdits(own.nodes + more.nodes, own.mounts + more.mounts, own.env + more.env)

    async def _change(self, work: Awaitable[Sequence[Gpu]], *, closes_driver: bool = False) -> None:
        try:
            self._apply_scan(await work)
        except GpuyardError:
            self.loop.trigger()  # A part of it may have been done.
            raise
        if closes_driver:
            self.loop.trigger()  # The other cards' faults are heard again from the next scan on.

    async def _read_again(self, devices: Sequence[str]) -> None:
        """Known cards are read by themselves. Only a name that no card has takes a scan of them all."""
        found = [self._by_name.get(name) or self._by_name.get(names.gpu_name_of(name)) for name in devices]
        addresses = [card.address for card in found if card and card.on_bus]
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESCAN_SECONDS):
                if len(addresses) < len(devices) or self.profile.vendor not in self._node.state.gpus:
                    await self.loop.run_and_wait()
                    return
                for address in dict.fromkeys(addresses):
                    with suppress(GpuyardError):  # The caller finds that the card still cannot be used.
                        await self.repartition(address, PartitionChange())
        self.loop.trigger()

    def _require_scan(self) -> None:
        if self.profile.vendor not in self._node.state.gpus:
            raise GpuyardError("the node's GPUs are still being discovered")

    def _gpu_at(self, address: str) -> Gpu:
        if not (card := next((gpu for gpu in self._gpus if gpu.address == address), None)):
            raise GpuyardError(f"there is no longer a GPU at {address}")
        return card

    def _apply_scan(self, scanned: Sequence[Gpu]) -> None:
        if self._node.state.config.manage_binding:
            scanned = [
                replace(gpu, vfio_obstacle=vfio.passthrough_blocker(self._host, gpu)) for gpu in scanned
            ]
        gpus = self._with_other_vendors(identity_cache.merge_with_scan(self._gpus, scanned))[
            self.profile.vendor
        ]
        self._monitor.process_scan(gpus, self.backend.samples())
        self._update_state(self._monitor.with_fabric_problems(gpus))

    def _update_state(self, gpus: list[Gpu]) -> None:
        by_vendor = self._with_other_vendors(gpus)
        self._gpus = by_vendor[self.profile.vendor]
        self._nodes_seen.update(node for gpu in gpus for node in gpu.nodes)
        self._by_name = {self.profile.device_name(gpu): gpu for gpu in self._gpus}
        state, vendor = self._node.state, self.profile.vendor
        made = frozenset(own.device for own in self.undo_log.all() if own.kind is MutationKind.MADE)
        self._node.update(gpus=by_vendor, on_demand_partitions={**state.on_demand_partitions, vendor: made})

    def _with_other_vendors(self, gpus: Sequence[Gpu]) -> dict[str, list[Gpu]]:
        """A card that has left the bus is forgotten once its slot has a card of any vendor."""
        by_vendor = {**self._node.state.gpus, self.profile.vendor: gpus}
        filled = {gpu.address for listed in by_vendor.values() for gpu in listed if gpu.on_bus}
        return {
            vendor: [gpu for gpu in listed if gpu.on_bus or gpu.address not in filled]
            for vendor, listed in by_vendor.items()
        }
