"""Checks that a GPU's NVLinks are up, and that its driver finds their fabric healthy."""

from gpuyard.api.health import Action, Severity
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import Finding
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.kubeletplugin.health.checks.state import UNDECIDED, CheckState, Verdict

TRAINING_SECONDS = 120

_FLAGS = {
    Measure.FABRIC_UNHEALTHY: "the driver's summary is Unhealthy",
    Measure.FABRIC_LIMITED: "the driver's summary is Limited Capacity",
    Measure.FABRIC_BANDWIDTH_DEGRADED: "the bandwidth is degraded",
    Measure.FABRIC_ROUTE_RECOVERING: "a route is being recovered",
    Measure.FABRIC_ROUTE_UNHEALTHY: "a route is unhealthy",
    Measure.FABRIC_TIMEOUT_RECOVERING: "it is recovering from an access timeout",
}
_MISCONFIGURATIONS = {
    2: "the system's GUID is wrong",
    3: "the chassis's serial number is wrong",
    4: "it is in no partition",
    5: "it has too few NVLinks",
    6: "its firmware is incompatible",
    7: "its location is invalid",
    8: "its state is invalid",
}
# The flags about routes are only evidence. Real GB200s with full bandwidth report an unhealthy route.
_DEGRADATIONS = (Measure.FABRIC_LIMITED, Measure.FABRIC_BANDWIDTH_DEGRADED, Measure.FABRIC_MISCONFIGURED)


def links_down(gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    up = sample.values.get(Measure.LINKS_UP)
    if up is None or gpu.fabric_obstacle or _is_in_mig_mode(gpu):
        state.forget_duration("down")
        return None if _is_in_mig_mode(gpu) else UNDECIDED
    most = state.highest("links", up)
    lasted, went_down = state.duration("down", up < most, sample.time)
    if up == most:
        return None
    # Links that are down from the first reading may still be training, after a boot or a reset.
    if not went_down and lasted < TRAINING_SECONDS:
        return UNDECIDED
    evidence = f"{up:g} NVLinks are up, and {most:g} have been up in this slot"
    return Finding(Severity.WARNING, Action.RESET, "it has NVLinks that have gone down", evidence)


def unhealthy_fabric(gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    if _is_in_mig_mode(gpu):
        return None
    if Measure.FABRIC_UNHEALTHY not in sample.values:
        return UNDECIDED
    if not state.exceeds_accepted("summary", sample.values[Measure.FABRIC_UNHEALTHY]):
        return None
    # The cause may be a switch or the fabric manager. Where a reset helps, the driver asks for one.
    return Finding(Severity.FAULT, Action.INSPECT, "its NVLink fabric is unhealthy", _evidence(sample))


def degraded_fabric(gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    if _is_in_mig_mode(gpu):
        return None
    exceeded = [
        state.exceeds_accepted(name, int(bool(sample.values[name])))
        for name in _DEGRADATIONS
        if name in sample.values
    ]
    if not exceeded or sample.values.get(Measure.FABRIC_UNHEALTHY):  # The fault has the same evidence.
        return UNDECIDED
    if not any(exceeded):
        return None
    return Finding(Severity.WARNING, Action.INSPECT, "its NVLink fabric is degraded", _evidence(sample))


def _is_in_mig_mode(gpu: Gpu) -> bool:
    """In MIG mode the driver turns the NVLinks off, and leaves the fabric."""
    return gpu.partitioning is not None and gpu.partitioning.enabled


def _evidence(sample: Sample) -> str:
    signs = [text for name, text in _FLAGS.items() if sample.values.get(name)]
    if code := int(sample.values.get(Measure.FABRIC_MISCONFIGURED, 0)):
        signs.append(_MISCONFIGURATIONS.get(code, f"its configuration is wrong (code {code})"))
    return "; ".join(signs)
