"""Checks a GPU's PCIe link for errors, replays and lost lanes."""

import math
from collections.abc import Iterable

from gpuyard.api.health import Action, Severity
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import Finding
from gpuyard.domain.links import AerCounters
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.kubeletplugin.health.checks.state import UNDECIDED, CheckState, Verdict

ERRORS_QUIET_SECONDS = 3600
REPLAYS_QUIET_SECONDS = 600
# These are DCGM's limits for each lane and minute, by the link's generation.
_REPLAYS = {1: 0.15, 2: 0.3, 3: 0.48, 4: 0.96, 5: 1.92, 6: 3.84}
_USUAL_WIDTH = 16


def fatal_error(gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    reading = sample.pcie
    if not reading:
        return UNDECIDED
    failed = [device for device in reading.card if state.exceeds_accepted(device.address, device.fatal)]
    # What the port had counted when this card was first seen may be the doing of an earlier card.
    if reading.port and state.exceeds_accepted("port", reading.port.fatal, accepts_first=True):
        failed.append(reading.port)
    if failed:
        # The kernel keeps its counts through a reset of the GPU, so only a reboot shows that this is over.
        finding = Finding(
            Severity.FAULT, Action.REBOOT, "its PCIe link has had a fatal error", _counts(failed)
        )
        return state.hold("errors", finding, reading.time, 0)
    # The kernel's log may have shown an error that no counter has, as it does where firmware handles AER.
    if not state.is_open("errors") or not gpu.responsive or not (reading.card or reading.port):
        return UNDECIDED
    return state.hold("errors", None, reading.time, 0)


def nonfatal_errors(_gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    """Correctable errors are only counted: healthy links have them, and the hardware has repaired them."""
    reading = sample.pcie
    if not reading:
        return UNDECIDED
    failed = []
    for device in filter(None, (*reading.card, reading.port)):
        counter = state.counters[device.address]
        counter.record(reading.time, device.nonfatal)
        if counter.last_rise:
            failed.append(device)
    if not (failed or state.is_open("errors")):  # A finding of this kind may come from the kernel's log.
        return UNDECIDED
    finding = Finding(
        Severity.WARNING, Action.INSPECT, "its PCIe link has uncorrectable errors", _counts(failed)
    )
    return state.hold("errors", finding if failed else None, reading.time, ERRORS_QUIET_SECONDS)


def replays(_gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    total = sample.values.get(Measure.PCIE_REPLAYS)
    if total is None:
        return UNDECIDED
    counter = state.counters["replays"]
    counter.record(sample.time, total)
    finding = None
    if count := counter.rise_within(60):
        # A link that cannot be read gets the most lenient limit.
        generation = (sample.pcie and sample.pcie.generation) or max(_REPLAYS)
        width = (sample.pcie and sample.pcie.width) or _USUAL_WIDTH
        limit = math.ceil(_REPLAYS[generation] * width)
        if count > limit:
            evidence = f"{math.ceil(count)} replays in a minute, and the limit for this link is {limit}"
            finding = Finding(
                Severity.WARNING, Action.INSPECT, "its PCIe link resends many packets", evidence
            )
    return state.hold("replays", finding, sample.time, REPLAYS_QUIET_SECONDS)


def narrow_link(_gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    """A slot may be narrow by design, so the card is compared only with its own past in this slot."""
    width = sample.pcie and sample.pcie.width
    if not width:
        return UNDECIDED
    widest = state.highest("width", width)
    if width == widest:
        return None
    evidence = f"the link is x{width}, and has been x{widest:g} in this slot"
    return Finding(Severity.WARNING, Action.INSPECT, "its PCIe link is narrower than it was", evidence)


def _counts(devices: Iterable[AerCounters]) -> str:
    return "; ".join(
        f"{device.address} has counted {device.fatal} fatal, {device.nonfatal} non-fatal and "
        f"{device.correctable} correctable errors" + (f" ({device.names})" if device.names else "")
        for device in devices
    )
