"""The agent's Prometheus metrics, computed from the node's state at each scrape."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from gpuyard.api.gpu import Trouble
from gpuyard.kubeletplugin.state import NodeState, withheld_gpus
from gpuyard.vendors.dialect import Dialect

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4


def render(state: NodeState, dialects: Collection[Dialect]) -> bytes:
    return generate_latest(_Collector(state, dialects))


@dataclass(frozen=True)
class _Collector:
    state: NodeState
    dialects: Collection[Dialect]

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily("gpuyard_agent_gpus", "GPUs on this node.", labels=("vendor", "state"))
        for dialect in self.dialects:
            withheld = withheld_gpus(self.state, dialect)
            counts = Counter(
                gpu.problem.kind if gpu.problem else "Withheld" if gpu.address in withheld else "Offered"
                for gpu in self.state.gpus.get(dialect.vendor, ())
            )
            for name in ("Offered", "Withheld", *Trouble):
                gauge.add_metric((dialect.vendor, name), counts[name])
        yield gauge
