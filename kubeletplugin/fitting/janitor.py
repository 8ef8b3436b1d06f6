"""Undoes what unprepare could not, and takes back the GPUs that were left on VFIO."""

from collections.abc import Collection

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu
from gpuyard.api.modes import Mode
from gpuyard.api.partitions import names
from gpuyard.daemon.chore import Chore
from gpuyard.daemon.events import Events
from gpuyard.kubeletplugin.hardware import Hardware
from gpuyard.kubeletplugin.offers import foreign_holders
from gpuyard.kubeletplugin.preparer import Preparer
from gpuyard.kubeletplugin.settings import Settings
from gpuyard.kubeletplugin.state import Node, NodeState

_DRIVER_TIMEOUTS = 30


class Janitor:
    def __init__(
        self,
        settings: Settings,
        node: Node,
        events: Events,
        preparer: Preparer,
        hardware: Collection[Hardware],
    ) -> None:
        self._node = node
        self._events = events
        self._preparer = preparer
        self._hardware = hardware
        self._said: set[str] = set()
        self._reclaimed: set[str] = set()
        waits = settings.host.driver_timeout * _DRIVER_TIMEOUTS
        self.chore = Chore("clean-up", self._clean, settings.recheck_interval * 6, waits)
        node.listen(
            self.chore.wake, lambda state: (state.leading, state.informed, state.entries, _well(state))
        )

    async def _clean(self) -> None:
        state, failures = self._node.state, list[str]()
        if not (state.leading and state.informed):
            return
        # Once for each time that it is orphaned: the status may lag behind a new binding.
        self._reclaimed &= {address for address, entry in (state.entries or {}).items() if entry.orphaned}
        for hardware in self._hardware:
            vendor = hardware.dialect.vendor
            if vendor in state.gpus and vendor in state.rules.vendors:
                failures += await self._preparer.fitter.tidy(hardware)
            for gpu in state.gpus.get(vendor, ()):
                try:
                    if self._is_orphan(hardware, gpu):
                        await self._reclaim(hardware, gpu)
                except GpuyardError as error:
                    failures.append(f"GPU {gpu.address} cannot be taken back from VFIO: {error}")
        for failure in set(failures) - self._said:
            self._events.warn("GPUCleanupFailed", failure)
        self._said = set(failures)

    def _is_orphan(self, hardware: Hardware, gpu: Gpu) -> bool:
        state = self._node.state
        if not (gpu.pci.on_vfio and state.rules.rebinding and state.mode_of(gpu.vendor) is not Mode.NONE):
            return False
        held = any(own.address == gpu.address for own, _ in foreign_holders(state, hardware.dialect))
        wanted = state.entry(gpu).orphaned and state.allows(gpu) and gpu.type == "gpu"
        return wanted and not held and gpu.address not in self._reclaimed

    async def _reclaim(self, hardware: Hardware, gpu: Gpu) -> None:
        name = hardware.dialect.device_name(gpu)
        async with self._preparer.fitter.exclusive():
            if any(name in map(names.card_of, hold.occupied) for hold in await self._preparer.holds()):
                return
            await hardware.take_back(gpu.address, None)
        self._reclaimed.add(gpu.address)
        self._events.note("GPUReclaimed", f"GPU {gpu.address} was orphaned on VFIO, and has its driver again")


def _well(state: NodeState) -> set[str]:
    return {gpu.address for gpus in state.gpus.values() for gpu in gpus if gpu.answers}
