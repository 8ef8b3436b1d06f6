"""gpuid's two counters."""

from collections import Counter
from collections.abc import Callable, Iterator

from gpuyard.domain.telemetry import Family, Series

_SUCCESS = Family("gpuid_export_success_total", "counter", "Batches exported.")
_FAILURE = Family("gpuid_export_failure_total", "counter", "Failed tries.")


class ExportMetrics:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, bool]] = Counter()

    def count(self, node: str, source: str, *, success: bool) -> None:
        self._counts[node, source.rpartition("/")[2], success] += 1

    def retain(self, wanted: Callable[[str, str], bool]) -> None:
        """By node and pod. Cloud nodes come and go, and their series must too."""
        self._counts = Counter({key: count for key, count in self._counts.items() if wanted(*key[:2])})

    def series(self) -> Iterator[Series]:
        for (node, pod, success), count in self._counts.items():
            yield _SUCCESS if success else _FAILURE, {"node": node, "pod": pod}, count
