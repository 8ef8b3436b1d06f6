"""Counts exports of GPU serials, under the metric names of gpuid, the program that gpuyard replaces."""

from collections.abc import Callable, Iterator

from prometheus_client import Counter, Metric


class ExportMetrics:
    def __init__(self) -> None:
        labels = ["node", "pod"]
        self._successes = Counter(
            "gpuid_export_success_total", "Batches of serials that were exported.", labels, registry=None
        )
        self._failures = Counter(
            "gpuid_export_failure_total", "Failed attempts to export a batch.", labels, registry=None
        )
        self._label_values: set[tuple[str, str]] = set()

    def count(self, node: str, source: str, *, success: bool) -> None:
        """`source` is the name of the pod that read the serials, with or without its namespace."""
        pod = source.rpartition("/")[2]
        counter = self._successes if success else self._failures
        counter.labels(node, pod).inc()
        self._label_values.add((node, pod))

    def retain(self, is_wanted: Callable[[str, str], bool]) -> None:
        """Drop the series of each node and pod that is not wanted, so that deleted nodes do not pile up."""
        for node, pod in list(self._label_values):
            if not is_wanted(node, pod):
                self._label_values.remove((node, pod))
                self._successes.remove(node, pod)
                self._failures.remove(node, pod)

    def collect(self) -> Iterator[Metric]:
        yield from self._successes.collect()
        yield from self._failures.collect()
