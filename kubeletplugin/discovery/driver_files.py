"""Names what containers should get with their GPUs, and this node cannot give them."""

from collections.abc import Collection
from contextlib import suppress

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.capability_warnings import CapabilityWarnings
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.state import NodeState, StateStore


class DriverFilesCheck:
    def __init__(
        self,
        settings: Settings,
        node: StateStore,
        notices: CapabilityWarnings,
        hardware: Collection[VendorHardware],
    ) -> None:
        self._node = node
        self._notices = notices
        self._hardware = hardware
        self.loop = ControlLoop("driver files", self._check, settings.recheck_interval * 6)
        node.subscribe(self.loop.trigger, _vendors_in_service)

    async def _check(self) -> None:
        vendors, missing = _vendors_in_service(self._node.state), list[str]()
        for hardware in self._hardware:
            if hardware.profile.vendor in vendors:
                with suppress(GpuyardError):  # Each GPU of an unusable driver reports that itself.
                    missing += hardware.backend.shared_edits().missing
        self._notices.set("DriverIncomplete", ". ".join(missing))


def _vendors_in_service(state: NodeState) -> set[str]:
    if not state.is_leader or state.mode not in (Mode.DRA, Mode.DP):
        return set()
    return {vendor for vendor, gpus in state.gpus.items() if any(gpu.responsive for gpu in gpus)}
