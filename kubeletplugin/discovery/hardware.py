"""Scans one vendor's GPUs into the node's state, looks devices up by name, and changes the GPUs."""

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
from gpuyard.kubeletplugin.discovery.links import LinkSensors
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.kubeletplugin.storage.marker_files import MarkerFiles
from gpuyard.kubeletplugin.storage.undo_log import DeviceMutation, MutationKind, UndoLog
from gpuyard.vendors import registry
from gpuyard.vendors.backend import ScanOptions
from gpuyard.vendors.hardware import pci, vfio
from gpuyard.vendors.profile import VendorProfile

log = logging.getLogger(__name__)

# Each driver call of a scan has its own deadline, so a scan may rightly take this many of them.
_TIMEOUTS_FOR_A_SCAN = 200
# The driver cannot be unloaded during a health check. In the mode `none`, another operator may need to
# unload it, so the agent checks only a sixth as often there, though never less than twice a minute for that.
_OBSERVER_SLOWDOWN = 6
_OBSERVER_LONGEST_SECONDS = 30
_RESCAN_SECONDS = 10


class VendorHardware:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        profile: VendorProfile,
        monitor: HealthMonitor,
        remembered: Sequence[Gpu],
    ) -> None:
        """`remembered` has the cards that an earlier agent saw, of any vendor."""
        self.profile = profile
        host = replace(settings.host, may_load_modules=True)
        self.backend = registry.hardware_backend(profile.vendor, host, self._on_driver_event)
        self.undo_log = UndoLog(settings.state_dir, profile.driver)
        self._monitor = monitor
        self._host = settings.host
        self._links = LinkSensors(settings.host)
        self._store = store
        self._gpus = [gpu for gpu in remembered if gpu.vendor == profile.vendor]
        self._gpus_by_name: dict[str, Gpu] = {}
        self._release_markers = MarkerFiles(settings.state_dir / "released")
        self._device_nodes_seen: set[str] = set()
        self._scan_interval = settings.scan_interval
        self._checked_at = float("-inf")
        longest_wait = settings.host.driver_timeout * _TIMEOUTS_FOR_A_SCAN
        self.loop = ControlLoop(f"{profile.vendor} scan", self._scan, settings.scan_interval, longest_wait)
        store.subscribe(self.loop.trigger, lambda state: (self._is_release_requested(state), state.observing))

    async def find_devices(self, device_names: Sequence[str]) -> list[Gpu]:
        """Look the devices up in the last scan, and call the driver only if that fails."""
        with suppress(GpuyardError):
            return list(map(self.lookup_device, device_names))
        await self._read_again(device_names)
        return list(map(self.lookup_device, device_names))

    async def find_on_bus(self, name: str) -> Gpu | None:
        """Return the GPU with its current binding, or None if the PCI bus has no GPU of that name."""
        gpu = self._gpus_by_name.get(name)
        if not (gpu and gpu.responsive and self._has_scanned_binding(gpu)):
            await self._read_again([name])
        self._require_scan()
        gpu = self._gpus_by_name.get(name)
        return gpu if gpu and gpu.on_bus else None

    def usable_device(self, device: PreparedDevice) -> Gpu:
        """Return the device if a container could use it right now, or raise why not."""
        gpu = self.lookup_device(device.name)
        if device.vfio and not gpu.pci.on_vfio:
            raise GpuyardError(f"{device.name} is not bound to VFIO")
        if gpu.problem and not (device.vfio or (device.admin and gpu.responsive)):
            raise GpuyardError(f"{device.name} cannot be used: {gpu.problem.message}")
        if gpu.partition and not gpu.partition.uuid:
            raise GpuyardError(f"{device.name} does not exist")
        return gpu

    def lookup_device(self, name: str) -> Gpu:
        """Return the device from the last scan.

        It may not be usable yet: it may be a partition that has to be created, or a GPU that is partitioned
        or has no driver.
        """
        self._require_scan()
        gpu = self._gpu_named(name)
        is_partition = name not in self._gpus_by_name and names.mig_placement(name)
        if gpu and gpu.problem and not gpu.responsive:
            # A whole GPU with no driver can still be bound to VFIO, or back to the vendor's driver.
            can_be_rebound = gpu.problem.kind is UnavailableReason.NO_DRIVER and not is_partition
            if not can_be_rebound:
                raise GpuyardError(f"{name} cannot be used: {gpu.problem.message}")
        if gpu and is_partition:
            gpu = variants.partition_by_name(gpu, self.profile, names.base_name(name))
        if not gpu:
            raise GpuyardError(
                f"this node has no GPU named {name}; if another driver named it, recreate the claim"
            )
        if not self._has_scanned_binding(gpu):
            raise GpuyardError(f"{name} was rebound, and has not been rediscovered yet")
        return gpu

    def container_edits(self, claim: PreparedClaim, device: PreparedDevice, gpu: Gpu) -> ContainerEdits:
        if device.vfio:
            return ContainerEdits(vfio.nodes(self._host, gpu, device.vfio))
        edits = self.backend.device_edits(gpu, admin=device.admin)
        if device.mps is None or not self.backend.mps_daemons:
            return edits
        mps = self.backend.mps_daemons.edits(claim.uid, device.mps)
        return ContainerEdits(edits.nodes + mps.nodes, edits.mounts + mps.mounts, edits.env + mps.env)

    def device_node_owners(self) -> dict[str, str]:
        """Return the name of the device that each path under /dev now belongs to."""
        owners: dict[str, str] = {}
        for gpu in self._gpus:
            for device in variants.existing_devices(gpu):
                if device.partition:
                    owners |= dict.fromkeys(device.partition.nodes, self.profile.device_name(device))
        for name, gpu in self._gpus_by_name.items():
            owners |= dict.fromkeys(gpu.nodes, name)
        return owners

    def processes_using_driver(self) -> dict[int, str]:
        """Return the names of the processes that would block a driver upgrade, by PID. This call blocks."""
        device_nodes = self._device_nodes_seen.union(*(gpu.nodes for gpu in self._gpus))
        processes = vfio.processes_using(self._host, device_nodes)
        pattern = self.profile.upstream.driver_process_pattern
        return {pid: name for pid, name in processes.items() if not (pattern and re.fullmatch(pattern, name))}

    async def repartition(self, address: str, change: PartitionChange) -> Gpu:
        """Apply the change, and return the GPU as it then is. An empty change only reads the GPU again."""
        await self._change(self.backend.repartition(self._gpu_at(address), change))
        return self._gpu_at(address)

    async def reset(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Reset these GPUs together, and return them as they then are."""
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

    def mark_undone(self, mutation: DeviceMutation) -> None:
        self.undo_log.remove(mutation)
        self._update_state(self._gpus)

    def forget(self, address: str) -> None:
        """Stop listing a GPU that has left the PCI bus."""
        self._update_state([gpu for gpu in self._gpus if gpu.on_bus or gpu.address != address])

    def on_uevent(self, uevent: Mapping[str, str]) -> None:
        self.backend.handle_uevent(uevent)
        self.loop.trigger()

    def request_check(self) -> None:
        """Measure the GPUs now, however long the interval between checks is."""
        self._checked_at = float("-inf")
        self.loop.trigger()

    def _on_driver_event(self, event: DriverEvent) -> None:
        if self._monitor.process_driver_event(event):
            self.request_check()  # A health check shows whether the driver now wants a reset.

    async def _scan(self) -> None:
        if self.profile.vendor not in self._store.state.config.vendors:
            self._update_state([])  # A scan would keep the driver open, which its own operator may not want.
        elif self._must_release_driver():
            self._checked_at = float("-inf")
            self._apply_scan(await self.backend.release_driver())
        else:
            self._apply_scan(await self.backend.scan(self._next_scan_options()))

    def _next_scan_options(self) -> ScanOptions:
        """A scan also measures the GPUs if a health check is due."""
        observing = self._store.state.observing
        interval = self._store.state.config.check_interval_seconds
        if observing:
            interval = max(interval, min(interval * _OBSERVER_SLOWDOWN, _OBSERVER_LONGEST_SECONDS))
        if interval <= self._scan_interval:
            return ScanOptions(observing=observing)
        now = time.monotonic()
        is_due = now >= self._checked_at + interval
        if is_due:
            self._checked_at = now
        self.loop.trigger_after(self._checked_at + interval - now)
        return ScanOptions(measuring=is_due, observing=observing)

    def _must_release_driver(self) -> bool:
        """The answer is kept on disk, so a new agent leaves the driver closed until it reads its Node."""
        is_marked = bool(self._release_markers.names(self.profile.driver))
        is_requested = self._is_release_requested(self._store.state)
        if is_requested is None:
            return is_marked
        if is_requested and not is_marked:
            if label := self._vendor_operator_label(self._store.state):
                log.info("releasing the %s driver while the node has %s", self.profile.vendor, label)
            self._release_markers.mark(self.profile.driver, "")
        elif is_marked and not is_requested:
            self._release_markers.unmark(self.profile.driver, "")
        return is_requested

    def _is_release_requested(self, state: NodeState) -> bool | None:
        """Return None until the Node has been read."""
        if not state.mode:
            return None
        maintenance_mode = agent_maintenance_mode(state.labels, self.profile.vendor)
        return maintenance_mode is AgentMaintenanceMode.RELEASED or bool(self._vendor_operator_label(state))

    def _vendor_operator_label(self, state: NodeState) -> str | None:
        """Return the label with which the vendor's own operator says that it needs the driver unused.

        A removed operator may have left its pause label behind, and that must not withdraw any GPU. So a
        pause counts only in the mode `none`.
        """
        upstream = self.profile.upstream
        patterns = [upstream.upgrade_label_pattern]
        if state.observing:
            patterns.append(upstream.pause_label_pattern)
        for pattern in filter(None, patterns):
            for label in map("=".join, state.labels.items()):
                if re.fullmatch(pattern, label):
                    return label
        return None

    async def _change(self, work: Awaitable[Sequence[Gpu]], *, closes_driver: bool = False) -> None:
        try:
            self._apply_scan(await work)
        except GpuyardError:
            self.loop.trigger()  # A part of the change may have been made.
            raise
        if closes_driver:
            self.loop.trigger()  # The next scan reopens the driver, which reports the other GPUs' faults.

    async def _read_again(self, device_names: Sequence[str]) -> None:
        """Read only these devices' GPUs. A full scan is needed only for a name that no known GPU has."""
        addresses = [gpu.address for gpu in map(self._gpu_named, device_names) if gpu and gpu.on_bus]
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESCAN_SECONDS):
                if len(addresses) < len(device_names) or self.profile.vendor not in self._store.state.gpus:
                    await self.loop.run_and_wait()
                    return
                for address in dict.fromkeys(addresses):
                    with suppress(GpuyardError):  # The caller finds that the GPU still cannot be used.
                        await self.repartition(address, PartitionChange())
        self.loop.trigger()

    def _require_scan(self) -> None:
        if self.profile.vendor not in self._store.state.gpus:
            raise GpuyardError("the node's GPUs are still being discovered")

    def _has_scanned_binding(self, gpu: Gpu) -> bool:
        """Return whether the GPU is still bound as it was at the last scan."""
        return pci.binding(self._host, gpu.address) == gpu.pci.binding

    def _gpu_named(self, device_name: str) -> Gpu | None:
        """Return the scanned GPU that the device is, or is a part of."""
        return self._gpus_by_name.get(device_name) or self._gpus_by_name.get(names.gpu_name_of(device_name))

    def _gpu_at(self, address: str) -> Gpu:
        for gpu in self._gpus:
            if gpu.address == address:
                return gpu
        raise GpuyardError(f"there is no longer a GPU at {address}")

    def _apply_scan(self, scanned: Sequence[Gpu]) -> None:
        if self._store.state.config.manage_binding:
            scanned = [
                replace(gpu, vfio_obstacle=vfio.passthrough_blocker(self._host, gpu)) for gpu in scanned
            ]
        merged = identity_cache.merge_with_scan(self._gpus, scanned)
        gpus = self._with_other_vendors(merged)[self.profile.vendor]
        check_interval = self._store.state.config.check_interval_seconds
        self._monitor.process_scan(gpus, self._links.add_to(self.backend.samples(), gpus, check_interval))
        self._update_state(self._monitor.with_fabric_problems(gpus))

    def _update_state(self, gpus: list[Gpu]) -> None:
        vendor = self.profile.vendor
        gpus_by_vendor = self._with_other_vendors(gpus)
        self._gpus = gpus_by_vendor[vendor]
        self._gpus_by_name = {self.profile.device_name(gpu): gpu for gpu in self._gpus}
        self._device_nodes_seen.update(node for gpu in gpus for node in gpu.nodes)
        created = frozenset(m.device for m in self.undo_log.all() if m.kind is MutationKind.MADE)
        self._store.update(
            gpus=gpus_by_vendor,
            on_demand_partitions={**self._store.state.on_demand_partitions, vendor: created},
        )

    def _with_other_vendors(self, gpus: Sequence[Gpu]) -> dict[str, list[Gpu]]:
        """Return every vendor's GPUs. A lost one is dropped once its PCI slot has a card of any vendor."""
        gpus_by_vendor = {**self._store.state.gpus, self.profile.vendor: gpus}
        filled_slots = {gpu.address for listed in gpus_by_vendor.values() for gpu in listed if gpu.on_bus}
        return {
            vendor: [gpu for gpu in listed if gpu.on_bus or gpu.address not in filled_slots]
            for vendor, listed in gpus_by_vendor.items()
        }
