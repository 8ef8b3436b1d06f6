"""What any daemon reports of itself, and Prometheus's text for any series."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from gpuyard.domain.telemetry import Distribution, Family, Series
from gpuyard.kube.control_loop import STARTING, ControlLoop

_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)


class CallMetrics:
    """How long each kind of call takes, and how often it fails."""

    def __init__(self, subject: str, what: str, kinds: Iterable[Mapping[str, str]]) -> None:
        self._seconds = Family(f"{subject}_duration_seconds", "histogram", f"How long {what} take.")
        self._errors = Family(f"{subject}_errors_total", "counter", f"Failures in {what}.")
        # From the start, or `increase` would miss the first of each.
        self._kinds = {tuple(labels.values()): _Kind(labels, Distribution(_BOUNDS)) for labels in kinds}

    def observe(self, *labels: str, seconds: float, errors: int) -> None:
        kind = self._kinds[labels]
        kind.seconds, kind.errors = kind.seconds.with_(seconds), kind.errors + errors

    def series(self) -> Iterator[Series]:
        for kind in self._kinds.values():
            yield from ((self._seconds, kind.labels, kind.seconds), (self._errors, kind.labels, kind.errors))


@dataclass
class _Kind:
    labels: Mapping[str, str]
    seconds: Distribution
    errors: int = 0


def of_chores(daemon: str, chores: Iterable[ControlLoop]) -> Iterator[Series]:
    name = f"gpuyard_{daemon}_task"
    runs = Family(f"{name}_runs_total", "counter", "Passes of each background task.")
    errors = Family(f"{name}_errors_total", "counter", "Those that failed.")
    failing = Family(f"{name}_failing", "gauge", "1 while the last one did.")
    for chore in chores:
        labels = {"task": chore.name}
        yield from ((runs, labels, chore.runs), (errors, labels, chore.failures))
        yield failing, labels, int(chore.problem not in (None, STARTING))


def by_family(series: Iterable[Series]) -> dict[Family, list[tuple[Mapping[str, str], float | Distribution]]]:
    families: dict[Family, list[tuple[Mapping[str, str], float | Distribution]]] = {}
    for family, labels, value in series:
        families.setdefault(family, []).append((labels, value))
    return families


def exposition(series: Iterable[Series]) -> bytes:
    from prometheus_client import Metric, generate_latest  # Not at start, which it would slow.

    metrics = []
    for family, points in by_family(series).items():
        # The library would add `_total` to a counter that has none, as DCGM's have not.
        odd = family.kind == "counter" and not family.name.endswith("_total")
        metric = Metric(family.name.removesuffix("_total"), family.help, "unknown" if odd else family.kind)
        for labels, value in points:
            for suffix, more, number in _samples(value):
                metric.add_sample(family.name + suffix, {**labels, **more}, number)
        metrics.append(metric)
    collector: Any = SimpleNamespace(collect=lambda: metrics)
    return generate_latest(collector).replace(b" untyped\n", b" counter\n")


def _samples(value: float | Distribution) -> Iterator[tuple[str, dict[str, str], float]]:
    if not isinstance(value, Distribution):
        yield "", {}, value
        return
    total = 0
    for bound, count in zip((*map(str, value.bounds), "+Inf"), value.buckets, strict=True):
        yield "_bucket", {"le": bound}, (total := total + count)
    yield from (("_count", {}, total), ("_sum", {}, value.sum))
