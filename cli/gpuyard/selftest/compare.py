"""Compares what we read of a GPU with what its vendor's tool says, as pure functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuyard.domain.gpu import MIB, Gpu
from gpuyard.domain.telemetry import Measure
from gpuyard.kubeletplugin.health.rules import Measurements
from gpuyard.vendors.selftest.inspector import Inspector, Outcome, ToolReading

Verdict = tuple[Outcome, str]


@dataclass(frozen=True)
class Tolerance:
    """How far apart two readings of a value may be, when they were taken moments apart."""

    unit: str = ""
    unit_size: float = 1
    """In the measure's base unit."""
    units: float = 0
    share: float = 0
    """Of the tool's value, on top of `units`."""

    def show(self, values: Sequence[float]) -> str:
        ends = dict.fromkeys(
            f"{round(value / self.unit_size, 1):.12g}" for value in (min(values), max(values))
        )
        return f"{' to '.join(ends)} {self.unit}".strip()


_EXACT = Tolerance()
_LOADS = (Measure.BUSY, Measure.MEMORY_BUSY, Measure.ENCODER_BUSY, Measure.DECODER_BUSY)
_TEMPERATURE_LIMITS = (Measure.CORE_TEMPERATURE_LIMIT, Measure.MEMORY_TEMPERATURE_LIMIT)
_TOLERANCES: dict[str, Tolerance] = {
    **dict.fromkeys((Measure.CORE_TEMPERATURE, Measure.MEMORY_TEMPERATURE), Tolerance("°C", 1, 3)),
    **dict.fromkeys(_TEMPERATURE_LIMITS, Tolerance("°C", 1, 3)),
    **dict.fromkeys((Measure.CORE_CLOCK, Measure.MEMORY_CLOCK), Tolerance("MHz", 1e6, 0, 0.1)),
    **dict.fromkeys((Measure.MEMORY_USED, Measure.MEMORY_FREE), Tolerance("MiB", MIB, 64)),
    **dict.fromkeys(_LOADS, Tolerance("%", 0.01, 15)),
    Measure.MEMORY_RESERVED: Tolerance("MiB", MIB, 1),
    Measure.POWER: Tolerance("W", 1, 5, 0.1),
    Measure.POWER_LIMIT: Tolerance("W", 1, 1),
}


def compare_facts(inspector: Inspector, gpu: Gpu, theirs: ToolReading) -> list[Verdict]:
    """What the tool does not give is not compared."""
    ours, tool = inspector.facts(gpu), inspector.tool
    given = {name: fact for name, fact in theirs.facts.items() if fact is not None}
    verdicts = [
        _lacking(inspector, name, str(fact))
        if ours.get(name) is None
        else (Outcome.FAILED, f"{name}: gpuyard has {ours[name]}, and {tool} has {fact}")
        for name, fact in given.items()
        if ours.get(name) != fact
    ]
    if mib := theirs.memory_mib:
        # The tool rounds to whole mebibytes, where we round down.
        if not gpu.memory_mib:
            verdicts.append(_lacking(inspector, "memory", f"{mib} MiB"))
        elif abs(gpu.memory_mib - mib) > 1 + mib * inspector.memory_tolerance:
            verdicts.append(
                (Outcome.FAILED, f"memory: gpuyard has {gpu.memory_mib} MiB, and {tool} has {mib} MiB")
            )
    return verdicts or [(Outcome.PASSED, f"the facts agree with {tool} ({len(given) + bool(mib)} compared)")]


def compare_sensors(
    inspector: Inspector, ours: Sequence[Measurements], theirs: Sequence[Measurements]
) -> list[Verdict]:
    """Each side has its readings from several moments. A measure agrees if the two ranges meet."""
    if not (names := list(dict.fromkeys(name for values in theirs for name in values))):
        return [(Outcome.SKIPPED, f"{inspector.tool} gives no sensor")]
    verdicts = [verdict for name in names for verdict in _compare_measure(inspector, name, ours, theirs)]
    return verdicts or [(Outcome.PASSED, f"the readings agree with {inspector.tool} ({len(names)} compared)")]


def _compare_measure(
    inspector: Inspector, name: str, ours: Sequence[Measurements], theirs: Sequence[Measurements]
) -> Iterator[Verdict]:
    tolerance, title = _TOLERANCES.get(name, _EXACT), name.replace("_", " ")
    our_range, their_range = ([values[name] for values in side if name in values] for side in (ours, theirs))
    # No card that is awake draws nothing: an energy counter that has not moved says nothing of power.
    if not our_range or (name == Measure.POWER and not any(our_range) and any(their_range)):
        yield _lacking(inspector, title, tolerance.show(their_range))
        return
    gap = max(min(our_range) - max(their_range), min(their_range) - max(our_range))
    if gap > tolerance.units * tolerance.unit_size + tolerance.share * max(their_range):
        said = (
            f"gpuyard has {tolerance.show(our_range)}, and {inspector.tool} has {tolerance.show(their_range)}"
        )
        yield Outcome.FAILED, f"{title}: {said}"


def _lacking(inspector: Inspector, name: str, value: str) -> Verdict:
    outcome = Outcome.FAILED if inspector.reads_same_interface else Outcome.WARNING
    return outcome, f"{name}: gpuyard has none, and {inspector.tool} has {value}"
