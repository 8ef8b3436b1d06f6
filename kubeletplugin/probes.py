"""Answers the agent's `/healthz` and `/readyz` probes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from aiohttp import web

from gpuyard.domain.gpu import UnavailableReason
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable.devices import mode_switch_blocker
from gpuyard.kubeletplugin.dra.registration import Registration
from gpuyard.kubeletplugin.events import summary
from gpuyard.kubeletplugin.reporting import Reporting
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.endpoints import failing_loops, probe_response, stalled_loops
from gpuyard.vendors.profile import VendorProfile

_HUNG = (UnavailableReason.HUNG, UnavailableReason.DRIVER_HUNG)


@dataclass(frozen=True)
class Probes:
    store: StateStore
    profiles: Collection[VendorProfile]
    registrations: Sequence[Registration]
    essential: Sequence[ControlLoop]
    """The loops without which pods get no GPU."""
    background: Sequence[ControlLoop]
    reporting: Reporting
    stall_timeout: float

    def pages(self) -> dict[str, Callable[[], web.Response]]:
        return {
            "/healthz": lambda: probe_response(self._liveness_problems()),
            "/readyz": lambda: probe_response(self._readiness_problems(), self._summary()),
        }

    def _liveness_problems(self) -> list[str]:
        return stalled_loops((*self.essential, *self.background), self.stall_timeout)

    def _readiness_problems(self) -> list[str]:
        state = self.store.state
        problems = [registration.problem() for registration in self.registrations]
        # During an update the old agent may be what blocks a new mode, and it stops only once we are ready.
        if state.is_leader:
            for profile in self.profiles:
                if state.gpus.get(profile.vendor):
                    problems.append(mode_switch_blocker(state, profile))
        problems.append(self.reporting.pod_tracker.problem())
        # One bad GPU must not hold up a rollout, but a driver that hangs on every GPU does.
        for vendor, gpus in state.gpus.items():
            if gpus and all(gpu.problem and gpu.problem.kind in _HUNG for gpu in gpus):
                problems.append(f"{vendor}: the driver does not answer")
        return [*self._liveness_problems(), *failing_loops(self.essential), *filter(None, problems)]

    def _summary(self) -> list[str]:
        state = self.store.state
        gpu_lines = [line for profile in self.profiles for line in summary(state, profile)]
        return [*gpu_lines, *state.capability_warnings.values()]
