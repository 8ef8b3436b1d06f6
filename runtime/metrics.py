"""The metrics that every gpuyard process has, and the text that `/metrics` serves."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.openmetrics import exposition as openmetrics

from gpuyard.kube.control_loop import STARTING, ControlLoop

CollectFunction = Callable[[], Iterable[Metric]]

_DURATION_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)

# The library would add a `*_created` series to every counter and histogram, on every node.
prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


@dataclass(frozen=True, eq=False)
class _FunctionCollector:
    function: CollectFunction

    def collect(self) -> Iterable[Metric]:
        return self.function()


def registry_of(*collect_functions: CollectFunction) -> CollectorRegistry:
    """Return a registry of the `process_*` metrics and of what the functions return at each scrape."""
    registry = CollectorRegistry()
    for function in collect_functions:
        registry.register(_FunctionCollector(function))
    ProcessCollector(registry=registry)
    return registry


class CallMetrics:
    """A histogram of how long each kind of call takes, and a counter of its failures."""

    def __init__(self, prefix: str, calls: str, label_sets: Sequence[Mapping[str, str]]) -> None:
        """`calls` names the calls in the help texts. Each kind of call has one of `label_sets`."""
        label_names = list(label_sets[0])
        self._duration = Histogram(
            f"{prefix}_duration_seconds",
            f"How long {calls} take.",
            label_names,
            buckets=_DURATION_BUCKETS,
            registry=None,
        )
        self._errors = Counter(f"{prefix}_errors_total", f"Failures in {calls}.", label_names, registry=None)
        # Every series starts at 0, or Prometheus's `increase` would miss the first call of each kind.
        self._by_labels = {
            tuple(labels.values()): (self._duration.labels(**labels), self._errors.labels(**labels))
            if labels
            else (self._duration, self._errors)
            for labels in label_sets
        }

    def observe(self, *label_values: str, seconds: float, errors: int) -> None:
        duration, error_count = self._by_labels[label_values]
        duration.observe(seconds)
        error_count.inc(errors)

    def collect(self) -> Iterator[Metric]:
        yield from self._duration.collect()
        yield from self._errors.collect()


def loop_metrics(process: str, loops: Iterable[ControlLoop]) -> Iterator[Metric]:
    """Report how often each control loop has run and failed. `process` is "agent" or "controller"."""
    prefix = f"gpuyard_{process}_task"
    runs = CounterMetricFamily(f"{prefix}_runs_total", "Runs of each background task.", labels=["task"])
    errors = CounterMetricFamily(
        f"{prefix}_errors_total", "Runs of each background task that failed.", labels=["task"]
    )
    failing = GaugeMetricFamily(
        f"{prefix}_failing", "1 if the task's last run failed, otherwise 0.", labels=["task"]
    )
    for loop in loops:
        runs.add_metric([loop.name], loop.runs)
        errors.add_metric([loop.name], loop.failures)
        failing.add_metric([loop.name], int(loop.problem not in (None, STARTING)))
    yield from (runs, errors, failing)


def exposition(families: Iterable[Metric]) -> bytes:
    """Return the families that have samples, in Prometheus's text format."""
    regular: list[Metric] = []
    counters_without_suffix: list[Metric] = []
    for family in families:
        if not family.samples:
            continue
        if family.type == "counter" and family.samples[0].name == family.name:
            counters_without_suffix.append(family)
        else:
            regular.append(family)
    text = prometheus_client.generate_latest(_FunctionCollector(lambda: regular))
    if counters_without_suffix:
        # DCGM Exporter's counters do not end in `_total`, and the library's writer for this format would
        # add that to their TYPE lines. Its OpenMetrics writer does not, and for a plain counter its output
        # is valid in both formats: the closing `# EOF` is a comment here.
        text += openmetrics.generate_latest(_FunctionCollector(lambda: counters_without_suffix))  # type: ignore[no-untyped-call]
    return text
