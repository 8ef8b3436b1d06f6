"""Turns the warning that a GPU's driver failed to start it into a fault, if the GPU stays unusable."""

import time

from gpuyard.api.health import FaultKind
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.health import DriverEvent, HealthFault
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.state import NodeState, StateStore

GRACE_SECONDS = 10


class FailedStarts:
    def __init__(self, store: StateStore, monitor: HealthMonitor) -> None:
        self._store = store
        self._monitor = monitor
        self._unusable_since: dict[str, float] = {}
        self.loop = ControlLoop("failed GPU starts", self._reconcile, None)
        store.subscribe(self.loop.trigger, _not_started)

    async def _reconcile(self) -> None:
        now = time.monotonic()
        warnings = _not_started(self._store.state)
        self._unusable_since = {address: self._unusable_since.get(address, now) for address in warnings}
        for address, warning in warnings.items():
            seconds_left = self._unusable_since[address] + GRACE_SECONDS - now
            if seconds_left > 0:
                self.loop.trigger_after(seconds_left)
            else:
                event = DriverEvent(address, warning.kind, warning.message, evidence=warning.evidence)
                self._monitor.process_log_event(event)


def _not_started(state: NodeState) -> dict[str, HealthFault]:
    """Return the warnings, by PCI address, of the GPUs that are unusable through no fault of the driver."""
    if not (state.is_leader and state.warnings):
        return {}
    found = {}
    for gpu in state.whole_gpus:
        if not gpu.problem or gpu.problem.kind is not UnavailableReason.DRIVER_UNUSABLE:
            continue
        others = [other for other in state.whole_gpus if other.vendor == gpu.vendor and other is not gpu]
        if others and not any(other.responsive for other in others):
            continue
        for warning in state.warnings.get(gpu.address, ()):
            if warning.kind is FaultKind.INIT_FAILED:
                found[gpu.address] = warning
    return found
