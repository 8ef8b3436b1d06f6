"""Runs every periodic check on a GPU's sample. The checks do no I/O."""

from collections.abc import Callable, Collection, Mapping

from gpuyard.api.health import FaultKind
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import Finding
from gpuyard.domain.telemetry import Sample
from gpuyard.kubeletplugin.health.checks import memory, nvlink, pcie, rdma, slowdown
from gpuyard.kubeletplugin.health.checks.state import UNDECIDED, CheckState, Verdict

_CHECKS: Mapping[FaultKind, Callable[[Gpu, Sample, CheckState], Verdict]] = {
    FaultKind.PCIE_FATAL_ERROR: pcie.fatal_error,
    FaultKind.PCIE_ERRORS: pcie.nonfatal_errors,
    FaultKind.PCIE_REPLAYS: pcie.replays,
    FaultKind.PCIE_LINK_NARROW: pcie.narrow_link,
    FaultKind.HARDWARE_SLOWDOWN: slowdown.hardware_slowdown,
    FaultKind.POWER_BRAKE: slowdown.power_brake,
    FaultKind.REMAP_PENDING: memory.pending_repair,
    FaultKind.MEMORY_WORN: memory.wear,
    FaultKind.NVLINK_DOWN: nvlink.links_down,
    FaultKind.FABRIC_UNHEALTHY: nvlink.unhealthy_fabric,
    FaultKind.FABRIC_DEGRADED: nvlink.degraded_fabric,
    FaultKind.RDMA_PORT_DOWN: rdma.port_down,
    FaultKind.RDMA_PORT_DEGRADED: rdma.port_degraded,
}


class HardwareChecks:
    """The caller stores each card's baselines together with its findings, and keeps them across reboots.

    Spans of time are measured by the readings' own times, so a sample that is given twice counts once.
    """

    def __init__(self) -> None:
        self._gpus: dict[str, Gpu] = {}
        self._states: dict[str, dict[FaultKind, CheckState]] = {}

    def evaluate(
        self, gpu: Gpu, sample: Sample, baselines: Mapping[str, float]
    ) -> tuple[Mapping[FaultKind, Finding | None], Mapping[str, float]]:
        """Return the findings and the new baselines.

        A kind that is shown to be absent has None, and one that the sample does not decide is left out.
        """
        self._gpus[gpu.address] = gpu
        if gpu.address not in self._states:
            self._states[gpu.address] = {kind: CheckState(kind) for kind in _CHECKS}
        updated = dict(baselines)
        findings: dict[FaultKind, Finding | None] = {}
        for kind, state in self._states[gpu.address].items():
            state.baselines = updated
            verdict = _CHECKS[kind](gpu, sample, state)
            if verdict is not UNDECIDED:
                findings[kind] = verdict
        return findings, baselines if updated == baselines else updated

    def accept(
        self, address: str, kinds: Collection[FaultKind], sample: Sample, baselines: Mapping[str, float]
    ) -> Mapping[str, float]:
        """Take the present readings as normal, because a person has cleared these kinds."""
        for kind in _CHECKS.keys() & kinds:
            state = CheckState(kind)
            state.baselines = {
                key: value for key, value in baselines.items() if not key.startswith(state.prefix)
            }
            if address in self._gpus:
                state.accepting = True
                _CHECKS[kind](self._gpus[address], sample, state)
                state.accepting = False
                self._states[address][kind] = state
            baselines = dict(state.baselines)
        return baselines

    def forget(self, address: str) -> None:
        """Drop the recent readings of a slot, which now has another card."""
        self._gpus.pop(address, None)
        self._states.pop(address, None)
