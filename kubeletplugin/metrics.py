"""The agent's Prometheus metrics, computed from the node's state at each scrape."""

from collections import Counter
from collections.abc import Collection, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpuyard.api.gpu import Trouble
from gpuyard.api.modes import Mode
from gpuyard.kubeletplugin.inventory.parts import Inventory
from gpuyard.kubeletplugin.offers import obstacle, withheld_gpus
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.dialect import Dialect


def collect(state: NodeState, dialects: Collection[Dialect], inventory: Inventory) -> Iterator[Metric]:
    gauge = GaugeMetricFamily("gpuyard_agent_gpus", "GPUs on this node.", labels=("vendor", "state"))
    for dialect in dialects:
        counts = Counter(_standings(state, dialect))
        for name in ("Offered", "Withheld", "Excluded", *Trouble):
            gauge.add_metric((dialect.vendor, name), counts[name])
    yield gauge
    yield from _as_the_metadata_collector(inventory)


def _as_the_metadata_collector(inventory: Inventory) -> Iterator[Metric]:
    prefix, tenants, file = "metadata_collector", inventory.tenants, inventory.metadata
    yield CounterMetricFamily(f"{prefix}_pod_mapper_failures", "Failures to annotate pods.", tenants.failures)
    yield GaugeMetricFamily(
        f"{prefix}_pod_mapper_consecutive_failures",
        "Those since the last success.",
        tenants.failures_in_a_row,
    )
    if file.path:
        name = f"{prefix}_collection_completed_timestamp_seconds"
        yield GaugeMetricFamily(name, "When the metadata was last collected, or 0.", file.completed)
        failures = CounterMetricFamily(f"{prefix}_nvidia_smi_failures", "Failed runs.", labels=("command",))
        for command, count in file.failures.items():
            failures.add_metric((command,), count)
        yield failures


def _standings(state: NodeState, dialect: Dialect) -> Iterator[str]:
    blocked, withheld = obstacle(state, dialect), withheld_gpus(state, dialect)
    for gpu in state.gpus.get(dialect.vendor, ()):
        if gpu.problem:
            yield gpu.problem.kind
        elif state.mode is Mode.NONE or not state.rules.allows(gpu):
            yield "Excluded"
        else:
            yield "Withheld" if blocked or gpu.address in withheld else "Offered"
