"""Undoes what unprepare could not, and takes back the GPUs that were left on VFIO."""

from collections.abc import Collection

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import names
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable.devices import externally_allocated_gpus
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.dra.prepare import ClaimPreparer
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.runtime.events import EventRecorder

_DRIVER_TIMEOUTS = 30


class DeviceCleanup:
    def __init__(
        self,
        settings: Settings,
        node: StateStore,
        events: EventRecorder,
        preparer: ClaimPreparer,
        hardware: Collection[VendorHardware],
    ) -> None:
        self._node = node
        self._events = events
        self._preparer = preparer
        self._hardware = hardware
        self._said: set[str] = set()
        self._reclaimed: set[str] = set()
        waits = settings.host.driver_timeout * _DRIVER_TIMEOUTS
        self.loop = ControlLoop("clean-up", self._clean, settings.recheck_interval * 6, waits)
        node.subscribe(
            self.loop.trigger,
            lambda state: (state.is_leader, state.has_synced, state.physical_gpus, _responsive_gpus(state)),
        )

    async def _clean(self) -> None:
        state, failures = self._node.state, list[str]()
        if not (state.is_leader and state.has_synced):
            return
        # Once for each time that it is orphaned: the status may lag behind a new binding.
        self._reclaimed &= {
            address for address, entry in (state.physical_gpus or {}).items() if entry.orphaned
        }
        for hardware in self._hardware:
            vendor = hardware.profile.vendor
            if vendor in state.gpus and vendor in state.config.vendors:
                failures += await self._preparer.fitter.undo_unused(hardware)
            for gpu in state.gpus.get(vendor, ()):
                try:
                    if self._is_orphan(hardware, gpu):
                        await self._reclaim(hardware, gpu)
                except GpuyardError as error:
                    failures.append(f"GPU {gpu.address} cannot be taken back from VFIO: {error}")
        for failure in set(failures) - self._said:
            self._events.warning("GPUCleanupFailed", failure)
        self._said = set(failures)

    def _is_orphan(self, hardware: VendorHardware, gpu: Gpu) -> bool:
        state = self._node.state
        if not (
            gpu.pci.on_vfio and state.config.manage_binding and state.mode_of(gpu.vendor) is not Mode.NONE
        ):
            return False
        held = any(
            own.address == gpu.address for own, _ in externally_allocated_gpus(state, hardware.profile)
        )
        wanted = state.physical_gpu(gpu).orphaned and state.allows(gpu) and gpu.type == "gpu"
        return wanted and not held and gpu.address not in self._reclaimed

    async def _reclaim(self, hardware: VendorHardware, gpu: Gpu) -> None:
        name = hardware.profile.device_name(gpu)
        async with self._preparer.fitter.exclusive():
            if any(name in map(names.gpu_name_of, hold.occupied) for hold in await self._preparer.holds()):
                return
            await hardware.rebind_to_host(gpu.address, None)
        self._reclaimed.add(gpu.address)
        self._events.normal(
            "GPUReclaimed", f"GPU {gpu.address} was orphaned on VFIO, and has its driver again"
        )


def _responsive_gpus(state: NodeState) -> set[str]:
    return {gpu.address for gpus in state.gpus.values() for gpu in gpus if gpu.responsive}
