"""The agent's Prometheus metrics, computed from the node's state at each scrape."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from gpuyard.api.gpu import Gpu, Trouble
from gpuyard.api.modes import Mode
from gpuyard.kubeletplugin.offers import obstacle, withheld_gpus
from gpuyard.kubeletplugin.state import NodeState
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
            counts = Counter(
                _standing(self.state, dialect, g) for g in self.state.gpus.get(dialect.vendor, ())
            )
            for name in ("Offered", "Withheld", "Excluded", *Trouble):
                gauge.add_metric((dialect.vendor, name), counts[name])
        yield gauge


def _standing(state: NodeState, dialect: Dialect, gpu: Gpu) -> str:
    if gpu.problem:
        return gpu.problem.kind
    if state.mode is Mode.NONE or not state.rules.allows(gpu):
        return "Excluded"
    return (
        "Withheld" if obstacle(state, dialect) or gpu.address in withheld_gpus(state, dialect) else "Offered"
    )
