"""Warns when the node's driver lacks a file that containers should get with their GPUs."""

from collections.abc import Collection
from contextlib import suppress

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.capability_warnings import CapabilityWarnings
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.state import NodeState, StateStore

_RECHECK_INTERVALS = 6


class DriverFilesCheck:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        warnings: CapabilityWarnings,
        hardware: Collection[VendorHardware],
    ) -> None:
        self._store = store
        self._warnings = warnings
        self._hardware = hardware
        self.loop = ControlLoop("driver files", self._check, settings.recheck_interval * _RECHECK_INTERVALS)
        store.subscribe(self.loop.trigger, _vendors_in_service)

    async def _check(self) -> None:
        vendors = _vendors_in_service(self._store.state)
        missing: list[str] = []
        for hardware in self._hardware:
            if hardware.profile.vendor in vendors:
                with suppress(GpuyardError):  # If the whole driver is unusable, each GPU already says so.
                    missing += hardware.backend.shared_edits().missing
        self._warnings.set("DriverIncomplete", ". ".join(missing))


def _vendors_in_service(state: NodeState) -> set[str]:
    if not state.is_leader or state.mode not in (Mode.DRA, Mode.DP):
        return set()
    return {vendor for vendor, gpus in state.gpus.items() if any(gpu.responsive for gpu in gpus)}
