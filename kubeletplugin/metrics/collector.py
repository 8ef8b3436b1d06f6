"""All of the agent's metrics, from what is in memory. Nothing here waits."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from gpuyard.domain.telemetry import GpuContainer, GpuReport, Series
from gpuyard.kubeletplugin.allocations import PodInfo
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.health.rules import GpuHealth
from gpuyard.kubeletplugin.metrics import agent
from gpuyard.kubeletplugin.metrics import gpu as neutral
from gpuyard.kubeletplugin.reporting import Reporting
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.metrics import CallMetrics
from gpuyard.vendors.profile import VendorProfile


@dataclass(frozen=True)
class AgentCollector:
    settings: Settings
    node: StateStore
    dialects: Collection[VendorProfile]
    monitor: HealthMonitor
    inventory: Reporting
    calls: CallMetrics
    sources: list[Callable[[], Iterable[Series]]] = field(default_factory=list)

    def series(self, *, name_tenants: bool = True) -> Iterator[Series]:
        yield from agent.series(self.node.state, self.dialects, self.inventory)
        yield from self.calls.series()
        for source in self.sources:
            yield from source()
        if self.node.state.is_leader:  # Or an update would count every GPU twice.
            yield from self._gpus(name_tenants=name_tenants)

    def _gpus(self, *, name_tenants: bool) -> Iterator[Series]:
        state, tenants = self.node.state, self._tenants()
        # Beside another stack, that stack's exporter serves the vendor's names already.
        vendor_metrics = self.settings.observer_metrics if state.observing else self.settings.vendor_metrics
        for dialect in self.dialects:
            for gpu in state.gpus.get(dialect.vendor, ()):
                sample = self.monitor.recent_sample(gpu.address)
                answered, record = (
                    self.monitor.sampled_at.get(gpu.address),
                    self.monitor.records.get(gpu.address, GpuHealth()),
                )
                age = answered and time.monotonic() - answered
                held = sorted(tenants.get(gpu.address, ()))
                # What is not in the report can reach no series, whichever vendor's code makes it.
                named, last_xid = held if name_tenants else (), self.monitor.last_xid(gpu.address)
                report = GpuReport(state.name, gpu, sample, state.faults_of(gpu), last_xid, named)
                pods = len({(tenant.namespace, tenant.pod) for tenant in held})
                yield from neutral.series(report, state, record.xids, age, pods)
                if dialect.vendor in vendor_metrics:
                    yield from dialect.exporter_metrics(report)

    def _tenants(self) -> dict[str, list[GpuContainer]]:
        """By PCI address."""
        state, found = self.node.state, dict[str, list[GpuContainer]]()
        for use, gpu in self.inventory.attribution.gpus_in_use(state):
            namespace, _, pod = use.pod.partition("/")
            uid, listed = (
                state.pods.get(use.pod, PodInfo()).uid or "",
                state.usage.containers if state.usage else (),
            )
            found.setdefault(gpu.address, []).extend(
                GpuContainer(namespace, pod, container, uid, use.resource, use.device, claim)
                for _, container, claim in [entry for entry in listed if entry[0] == use] or [(use, "", "")]
            )
        return found
