"""Undoes the changes that unprepare could not, and returns orphaned GPUs from VFIO to their driver."""

from collections.abc import Collection

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import names
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable.devices import externally_allocated_gpus
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.deviceconfig.configurator import DeviceConfigurator
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.runtime.events import EventRecorder

_RECHECK_INTERVALS = 6
_TIMEOUTS_FOR_A_CLEANUP = 30


class DeviceCleanup:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        events: EventRecorder,
        configurator: DeviceConfigurator,
        hardware: Collection[VendorHardware],
    ) -> None:
        self._store = store
        self._events = events
        self._configurator = configurator
        self._hardware = hardware
        self._reported_failures: set[str] = set()
        self._reclaimed: set[str] = set()
        interval = settings.recheck_interval * _RECHECK_INTERVALS
        longest_wait = settings.host.driver_timeout * _TIMEOUTS_FOR_A_CLEANUP
        self.loop = ControlLoop("clean-up", self._reconcile, interval, longest_wait)
        store.subscribe(self.loop.trigger, _inputs)

    async def _reconcile(self) -> None:
        state = self._store.state
        if not (state.is_leader and state.has_synced):
            return
        # A GPU is reclaimed once each time it is orphaned, since its status may lag behind a new binding.
        self._reclaimed &= {address for address, gpu in (state.physical_gpus or {}).items() if gpu.orphaned}
        failures: set[str] = set()
        for hardware in self._hardware:
            vendor = hardware.profile.vendor
            if vendor in state.gpus and vendor in state.config.vendors:
                failures.update(await self._configurator.undo_unused(hardware))
            for gpu in state.gpus.get(vendor, ()):
                try:
                    if self._is_orphan(hardware, gpu):
                        await self._reclaim(hardware, gpu)
                except GpuyardError as error:
                    failures.add(f"GPU {gpu.address} cannot be taken back from VFIO: {error}")
        for failure in failures - self._reported_failures:
            self._events.warning("GPUCleanupFailed", failure)
        self._reported_failures = failures

    def _is_orphan(self, hardware: VendorHardware, gpu: Gpu) -> bool:
        state = self._store.state
        if not (gpu.pci.on_vfio and state.config.manage_binding) or state.mode_of(gpu.vendor) is Mode.NONE:
            return False
        if any(
            other.address == gpu.address for other, _ in externally_allocated_gpus(state, hardware.profile)
        ):
            return False
        is_orphaned = gpu.type == "gpu" and state.physical_gpu(gpu).orphaned
        return is_orphaned and state.allows(gpu) and gpu.address not in self._reclaimed

    async def _reclaim(self, hardware: VendorHardware, gpu: Gpu) -> None:
        name = hardware.profile.device_name(gpu)
        async with self._configurator.exclusive() as prepared:
            if any(name in map(names.gpu_name_of, claim.occupied) for claim in prepared):
                return
            await hardware.rebind_to_host(gpu.address, None)
        self._reclaimed.add(gpu.address)
        self._events.normal(
            "GPUReclaimed", f"GPU {gpu.address} was orphaned on VFIO, and has its driver again"
        )


def _inputs(state: NodeState) -> object:
    responsive = {gpu.address for gpus in state.gpus.values() for gpu in gpus if gpu.responsive}
    return state.is_leader, state.has_synced, state.physical_gpus, responsive
