"""The agent's Prometheus metrics, computed from the node's state at each scrape."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from gpuyard.api.gpu import Trouble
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
            counts = Counter(_standings(self.state, dialect))
            for name in ("Offered", "Withheld", "Excluded", *Trouble):
                gauge.add_metric((dialect.vendor, name), counts[name])
        yield gauge


def _standings(state: NodeState, dialect: Dialect) -> Iterator[str]:
    blocked, withheld = obstacle(state, dialect), withheld_gpus(state, dialect)
    for gpu in state.gpus.get(dialect.vendor, ()):
        if gpu.problem:
            yield gpu.problem.kind
        elif state.mode is Mode.NONE or not state.rules.allows(gpu):
            yield "Excluded"
        else:
            yield "Withheld" if blocked or gpu.address in withheld else "Offered"
