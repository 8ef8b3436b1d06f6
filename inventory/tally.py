"""gpuid's two counters."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, Metric


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, bool]] = Counter()

    def count(self, node: str, source: str, *, success: bool) -> None:
        self._counts[node, source.rpartition("/")[2], success] += 1

    def keep(self, wanted: Callable[[str, str], bool]) -> None:
        """By node and pod. Cloud nodes come and go, and their series must too."""
        self._counts = Counter({key: count for key, count in self._counts.items() if wanted(*key[:2])})

    def collect(self) -> Iterator[Metric]:
        for name, success, text in (
            ("success", True, "Batches exported."),
            ("failure", False, "Failed tries."),
        ):
            family = CounterMetricFamily(f"gpuid_export_{name}", text, labels=("node", "pod"))
            for (node, pod, outcome), count in self._counts.items():
                if outcome == success:
                    family.add_metric((node, pod), count)
            yield family
