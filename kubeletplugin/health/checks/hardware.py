"""Runs every periodic check on a GPU's sample."""

from collections.abc import Collection, Mapping

from gpuyard.api.health import Action, FaultKind, Severity
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import Finding
from gpuyard.domain.telemetry import Measure, Sample


class HardwareChecks:
    def evaluate(
        self, gpu: Gpu, sample: Sample, baselines: Mapping[str, float], now: float
    ) -> tuple[Mapping[FaultKind, Finding | None], Mapping[str, float]]:
        """Return the findings, where None means that a kind is shown absent, and the baselines to store."""
        if Measure.REMAP_PENDING not in sample.values:
            return {}, baselines
        pending = Finding(Severity.WARNING, Action.RESET, "a repair of its memory waits for a reset")
        return {FaultKind.REMAP_PENDING: pending if sample.values[Measure.REMAP_PENDING] else None}, baselines

    def accept(
        self, address: str, kinds: Collection[FaultKind], sample: Sample, baselines: Mapping[str, float]
    ) -> Mapping[str, float]:
        """Take the present level as normal, because a person has cleared these kinds."""
        return baselines

    def forget(self, address: str) -> None:
        """Drop the recent readings of a slot, which now has another card."""
