"""Checks the InfiniBand and RoCE ports next to a GPU. A port counts only once it has been seen active."""

import math
from collections.abc import Iterator

from gpuyard.api.health import Action, Severity
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import Finding
from gpuyard.domain.links import RdmaPort
from gpuyard.domain.telemetry import Sample
from gpuyard.kubeletplugin.health.checks.state import UNDECIDED, CheckState, Verdict, worst

# These are gpud's numbers.
DOWN_SECONDS = 240
RETURNED_SECONDS = 600
FLAPS = 3
FLAP_WINDOW_SECONDS = 12 * 3600

ERRORS_QUIET_SECONDS = 3600
# These are NVSentinel's limits: how much each counter may rise, and in how many seconds.
_ERROR_LIMITS = {
    "excessive_buffer_overrun_errors": (0, 60),
    "local_link_integrity_errors": (0, 60),
    "rnr_nak_retry_err": (0, 60),
    "symbol_error": (120, 3600),
    "link_error_recovery": (5, 60),
    "port_rcv_errors": (10 * 60, 60),
    "port_xmit_discards": (100 * 60, 60),
    "local_ack_timeout_err": (60, 60),
}


def port_down(_gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    reading = sample.rdma
    if not reading:
        return UNDECIDED
    ports = {_key(port): port for port in reading.ports}
    for key, present in ports.items():
        if present.active:
            state.highest(f"active/{key}", 1)
    verdicts = []
    for key in state.names("active/"):
        port = ports.get(key)
        address = key.partition("/")[0]
        # A NIC that is on the bus but is not listed may have been given to a virtual machine or a pod.
        is_down = not port.active if port else address not in reading.pci_addresses
        lasted, went_down = state.duration(key, is_down, reading.time)
        has_lost_link = bool(port and _times_downed(port, state, reading.time)) and went_down
        finding = None
        # The wait is for a port that is still starting, after a boot or a new driver.
        if is_down and (lasted >= DOWN_SECONDS or has_lost_link or state.is_open(key)):
            evidence = f"the NIC at {address} has left the PCI bus"
            if port:
                evidence = (
                    f"{_name(port)} is {port.state} ({port.physical_state or 'unknown'}), and was active"
                )
            finding = _warning("an RDMA port next to it is down", evidence)
        verdicts.append(state.hold(key, finding, reading.time, RETURNED_SECONDS))
    return worst(verdicts)


def port_degraded(_gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    reading = sample.rdma
    if not reading:
        return UNDECIDED
    flapping = [finding for port in reading.ports if (finding := _flapping(port, state, reading.time))]
    errors = [finding for port in reading.ports for finding in _errors(port, state, reading.time)]
    return worst(
        [
            *(_slow(port, state, reading.time) for port in reading.ports),
            state.hold("flapping", next(iter(flapping), None), reading.time, FLAP_WINDOW_SECONDS),
            state.hold("errors", next(iter(errors), None), reading.time, ERRORS_QUIET_SECONDS),
        ]
    )


def _slow(port: RdmaPort, state: CheckState, time: float) -> Verdict:
    cause = f"slow/{_key(port)}"
    if not (port.active and port.gigabits):  # A port that is down shows a default rate.
        return UNDECIDED if state.is_open(cause) else None
    fastest = state.highest(f"rate/{_key(port)}", port.gigabits)
    finding = None
    if port.gigabits < fastest:
        evidence = f"{_name(port)} runs at {port.gigabits:g} Gb/s, and has run at {fastest:g} Gb/s"
        finding = _warning("an RDMA port next to it is slower than it was", evidence)
    return state.hold(cause, finding, time, 0)


def _flapping(port: RdmaPort, state: CheckState, time: float) -> Finding | None:
    key = _key(port)
    counted = _times_downed(port, state, time)
    lasted, has_changed = state.duration(key, port.active, time)
    is_new_state = has_changed and not lasted
    # The counter also has the drops between two readings, but it stops at 255, and some NICs lack it.
    was_active = port.active != is_new_state
    drops = max(counted, int(not port.active)) if was_active else 0
    if not drops:
        return None
    times = state.times[key]
    if time not in times:
        times.extend([time] * min(drops, FLAPS))
    recent = sum(time - earlier < FLAP_WINDOW_SECONDS for earlier in times)
    if recent < FLAPS:
        return None
    evidence = f"{_name(port)} went down at least {recent} times in {FLAP_WINDOW_SECONDS // 3600} hours"
    return _warning("an RDMA port next to it keeps going down", evidence)


def _errors(port: RdmaPort, state: CheckState, time: float) -> Iterator[Finding]:
    for name, (limit, seconds) in _ERROR_LIMITS.items():
        if name in port.counters:
            counter = state.counters[f"{_key(port)}/{name}"]
            counter.record(time, port.counters[name])
            if counter.last_rise and port.active and (rise := counter.rise_within(seconds)) > limit:
                period = "a minute" if seconds == 60 else "an hour"
                evidence = (
                    f"{name} of {_name(port)} rose by {math.ceil(rise)} in {period}; the limit is {limit}"
                )
                yield _warning("an RDMA port next to it has errors", evidence)


def _times_downed(port: RdmaPort, state: CheckState, time: float) -> int:
    """Return how often the NIC has counted a loss of the link since the reading before."""
    if "link_downed" not in port.counters:
        return 0
    counter = state.counters[f"{_key(port)}/link_downed"]
    counter.record(time, port.counters["link_downed"])
    return int(counter.last_rise)


def _key(port: RdmaPort) -> str:
    return f"{port.address}/{port.number}"


def _name(port: RdmaPort) -> str:
    return f"{port.device} port {port.number} at {port.address}"


def _warning(message: str, evidence: str) -> Finding:
    return Finding(Severity.WARNING, Action.INSPECT, message, evidence)
