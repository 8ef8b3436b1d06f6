"""Checks whether the hardware cuts a GPU's clock. The driver's own capping of power and heat is normal."""

import math

from gpuyard.api.health import Action, Severity
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import Finding
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.kubeletplugin.health.checks.state import UNDECIDED, CheckState, Verdict

# This is gpud's rule. The flag also shows for a moment when the clock changes, so once is not enough.
SLOWED_MINUTES = 6
WINDOW_MINUTES = 10
QUIET_SECONDS = 600
# A shorter brake costs nothing. In driver 580.65 the timer's field also holds a setting, which may change.
_SHORTEST_BRAKE_SECONDS = 0.01


def hardware_slowdown(_gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    flag = sample.values.get(Measure.HARDWARE_SLOWED)
    counted = _seconds_since_last_check(sample, Measure.HARDWARE_SLOWED_FOR, state)
    if flag is None and counted is None:
        return UNDECIDED
    lasted, _ = state.duration("flag", bool(flag), sample.time)
    finding = None
    if flag or counted:
        # A slowdown that spans several minutes counts in each of them, however seldom the GPU is checked.
        seconds = min(max(lasted if flag else 0, counted or 0), WINDOW_MINUTES * 60)
        now = sample.time // 60
        known = state.times["minutes"]
        minutes = {*known, *(now - back for back in range(max(math.ceil(seconds / 60), 1)))}
        known.clear()
        known.extend(sorted(minute for minute in minutes if minute > now - WINDOW_MINUTES))
        if len(known) >= SLOWED_MINUTES:
            evidence = (
                f"it was slowed in {len(known)} of the last {WINDOW_MINUTES} minutes{_readings(sample)}"
            )
            message = "its hardware keeps slowing it down; check its cooling and its power"
            finding = Finding(Severity.WARNING, Action.INSPECT, message, evidence)
    return state.hold("slowdown", finding, sample.time, QUIET_SECONDS)


def power_brake(_gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    flag = sample.values.get(Measure.POWER_BRAKED)
    counted = _seconds_since_last_check(sample, Measure.POWER_BRAKED_FOR, state)
    if flag is None and counted is None:
        return UNDECIDED
    finding = None
    if state.exceeds_accepted("brake", int(bool(flag) or (counted or 0) >= _SHORTEST_BRAKE_SECONDS)):
        seen = "the brake is on" if flag else f"the brake was on for {counted:.3g} s since the last check"
        message = "the machine has applied its power brake; check the power supplies"
        finding = Finding(Severity.WARNING, Action.INSPECT, message, seen + _readings(sample))
    return state.hold("brake", finding, sample.time, QUIET_SECONDS)


def _seconds_since_last_check(sample: Sample, measure: Measure, state: CheckState) -> float | None:
    """Return the rise of the driver's timer, which also has the slowdowns between two checks."""
    if measure not in sample.values:
        return None
    counter = state.counters[measure]
    counter.record(sample.time, sample.values[measure])
    return counter.last_rise


def _readings(sample: Sample) -> str:
    units = ((Measure.CORE_CLOCK, 1e6, "MHz"), (Measure.CORE_TEMPERATURE, 1, "°C"), (Measure.POWER, 1, "W"))
    shown = [
        f"{sample.values[name] / size:.0f} {unit}" for name, size, unit in units if name in sample.values
    ]
    return f"; it is at {', '.join(shown)}" if shown else ""
