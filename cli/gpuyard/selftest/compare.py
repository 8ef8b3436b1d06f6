"""Compares what gpuyard reads from a GPU with what the vendor's own tool reports."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard.domain.gpu import MIB, Gpu
from gpuyard.domain.telemetry import Measure
from gpuyard.kubeletplugin.health.rules import Measurements
from gpuyard.vendors.selftest.inspector import Inspector, Outcome, ToolReading

Verdict = tuple[Outcome, str]
"""The outcome of a comparison, and a message about it."""


@dataclass(frozen=True)
class Tolerance:
    """How far apart two readings of a measure may be, given that they were taken moments apart."""

    unit: str = ""
    unit_size: float = 1
    """The size of `unit` in the measure's base unit."""
    absolute: float = 0
    """The allowed difference in `unit`."""
    relative: float = 0
    """A further allowed difference, as a fraction of the tool's value."""

    def allowed_gap(self, tool_value: float) -> float:
        return self.absolute * self.unit_size + self.relative * tool_value

    def format_range(self, values: Sequence[float]) -> str:
        low, high = (f"{round(value / self.unit_size, 1):.12g}" for value in (min(values), max(values)))
        text = low if low == high else f"{low} to {high}"
        return f"{text} {self.unit}".strip()


_EXACT = Tolerance()
_TEMPERATURE = Tolerance("°C", absolute=3)
_CLOCK = Tolerance("MHz", 1e6, relative=0.1)
_MEMORY = Tolerance("MiB", MIB, absolute=64)
_LOAD = Tolerance("%", 0.01, absolute=15)
_TOLERANCES: dict[str, Tolerance] = {
    Measure.CORE_TEMPERATURE: _TEMPERATURE,
    Measure.MEMORY_TEMPERATURE: _TEMPERATURE,
    Measure.CORE_TEMPERATURE_LIMIT: _TEMPERATURE,
    Measure.MEMORY_TEMPERATURE_LIMIT: _TEMPERATURE,
    Measure.CORE_CLOCK: _CLOCK,
    Measure.MEMORY_CLOCK: _CLOCK,
    Measure.MEMORY_USED: _MEMORY,
    Measure.MEMORY_FREE: _MEMORY,
    Measure.MEMORY_RESERVED: Tolerance("MiB", MIB, absolute=1),
    Measure.BUSY: _LOAD,
    Measure.MEMORY_BUSY: _LOAD,
    Measure.ENCODER_BUSY: _LOAD,
    Measure.DECODER_BUSY: _LOAD,
    Measure.POWER: Tolerance("W", absolute=5, relative=0.1),
    Measure.POWER_LIMIT: Tolerance("W", absolute=1),
}


def compare_facts(inspector: Inspector, gpu: Gpu, reading: ToolReading) -> list[Verdict]:
    """Compare the GPU's fixed properties. One that the tool does not report is not compared."""
    our_facts = inspector.facts(gpu)
    tool_facts = {name: value for name, value in reading.facts.items() if value is not None}
    verdicts = []
    for name, tool_value in tool_facts.items():
        if our_facts.get(name) is None:
            verdicts.append(_missing(inspector, name, tool_value))
        elif our_facts[name] != tool_value:
            verdicts.append(_different(inspector, name, our_facts[name], tool_value))
    compared = len(tool_facts)
    if tool_mib := reading.memory_mib:
        compared += 1
        if not gpu.memory_mib:
            verdicts.append(_missing(inspector, "memory", f"{tool_mib} MiB"))
        # The tool rounds to the nearest mebibyte, whereas we round down.
        elif abs(gpu.memory_mib - tool_mib) > 1 + tool_mib * inspector.memory_tolerance:
            verdicts.append(_different(inspector, "memory", f"{gpu.memory_mib} MiB", f"{tool_mib} MiB"))
    return verdicts or [(Outcome.PASSED, f"the facts agree with {inspector.tool} ({compared} compared)")]


def compare_sensors(
    inspector: Inspector, our_readings: Sequence[Measurements], tool_readings: Sequence[Measurements]
) -> list[Verdict]:
    """Each side has readings from several moments. A measure agrees if its two ranges meet."""
    measures = list(dict.fromkeys(measure for reading in tool_readings for measure in reading))
    if not measures:
        return [(Outcome.SKIPPED, f"{inspector.tool} reports no sensor readings")]
    verdicts = []
    for measure in measures:
        ours = [reading[measure] for reading in our_readings if measure in reading]
        theirs = [reading[measure] for reading in tool_readings if measure in reading]
        if verdict := _compare_measure(inspector, measure, ours, theirs):
            verdicts.append(verdict)
    return verdicts or [
        (Outcome.PASSED, f"the readings agree with {inspector.tool} ({len(measures)} compared)")
    ]


def _compare_measure(
    inspector: Inspector, measure: str, ours: Sequence[float], theirs: Sequence[float]
) -> Verdict | None:
    tolerance = _TOLERANCES.get(measure, _EXACT)
    name = measure.replace("_", " ")
    # A GPU that is awake always draws power. If we have 0, its energy counter has not moved, so we know none.
    power_is_unknown = measure == Measure.POWER and not any(ours) and any(theirs)
    if not ours or power_is_unknown:
        return _missing(inspector, name, tolerance.format_range(theirs))
    gap = max(min(ours) - max(theirs), min(theirs) - max(ours))
    if gap > tolerance.allowed_gap(max(theirs)):
        return _different(inspector, name, tolerance.format_range(ours), tolerance.format_range(theirs))
    return None


def _different(inspector: Inspector, name: str, our_value: object, tool_value: object) -> Verdict:
    return Outcome.FAILED, f"{name}: gpuyard has {our_value}, and {inspector.tool} has {tool_value}"


def _missing(inspector: Inspector, name: str, tool_value: object) -> Verdict:
    outcome = Outcome.FAILED if inspector.reads_same_interface else Outcome.WARNING
    return outcome, f"{name}: gpuyard has none, and {inspector.tool} has {tool_value}"
