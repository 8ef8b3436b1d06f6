"""Collects all of the agent's metrics. It reads only memory, so a scrape never waits for a GPU."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client import Metric

from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.telemetry import GpuContainer, GpuReport, PartitionReport, Sample
from gpuyard.kubeletplugin.allocations import PodInfo
from gpuyard.kubeletplugin.health.gpu_health import GpuHealth
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.journal.gpu_share import partition_of
from gpuyard.kubeletplugin.metrics.agent import gpu_counts
from gpuyard.kubeletplugin.metrics.definition import GpuSnapshot
from gpuyard.kubeletplugin.metrics.gpu import gpu_metrics
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.metrics import CollectFunction
from gpuyard.vendors.profile import VendorProfile


@dataclass(frozen=True)
class AgentCollector:
    store: StateStore
    profiles: Collection[VendorProfile]
    monitor: HealthMonitor
    attribution: GpuAttribution
    sources: list[CollectFunction] = field(default_factory=list)
    """The other parts of the agent that have metrics. None of their metrics may name a pod."""

    def collect(self, *, with_pod_names: bool = True) -> Iterator[Metric]:
        yield gpu_counts(self.store.state, self.profiles)
        for source in self.sources:
            yield from source()
        # Two agents overlap during an update. If both reported, every GPU would count twice.
        if self.store.state.is_leader:
            yield from self._collect_gpus(with_pod_names=with_pod_names)

    def _collect_gpus(self, *, with_pod_names: bool) -> Iterator[Metric]:
        state = self.store.state
        containers = self._containers_by_address()
        all_snapshots = []
        for profile in self.profiles:
            snapshots = [
                self._snapshot(gpu, containers.get(gpu.address, []), with_pod_names=with_pod_names)
                for gpu in state.gpus.get(profile.vendor, ())
            ]
            all_snapshots += snapshots
            if snapshots and state.config.serves_vendor_metrics(profile.vendor, observing=state.observing):
                yield from profile.exporter_metrics([snapshot.report for snapshot in snapshots])
        yield from gpu_metrics(all_snapshots)

    def _snapshot(self, gpu: Gpu, containers: list[GpuContainer], *, with_pod_names: bool) -> GpuSnapshot:
        state = self.store.state
        sample = self.monitor.recent_sample(gpu.address)
        # A name that is not in the report can reach no series, whichever vendor's code makes the series.
        named = sorted(containers) if with_pod_names else []
        report = GpuReport(
            node=state.name,
            gpu=gpu,
            sample=sample,
            faults=state.faults_of(gpu),
            last_xid=self.monitor.last_xid(gpu.address),
            containers=named,
            partitions=list(self._partitions(gpu, sample, named)),
        )
        # A GPU that the policy filters out may well have no driver, and must not raise an alert.
        lacks_driver = gpu.problem is not None and gpu.problem.kind is UnavailableReason.NO_DRIVER
        reports_health = state.allows(gpu) or not lacks_driver
        sampled_at = self.monitor.sampled_at.get(gpu.address)
        return GpuSnapshot(
            report=report,
            fault_kinds=list(state.health_problems(gpu)) if reports_health else None,
            warning_kinds={warning.kind.value for warning in state.warnings_of(gpu)},
            cordoned=bool(state.cordons_on(gpu)),
            xid_counts=self.monitor.records.get(gpu.address, GpuHealth()).xids,
            sample_age=time.monotonic() - sampled_at if sampled_at else None,
            pod_count=len({(container.namespace, container.pod) for container in containers}),
        )

    def _partitions(
        self, gpu: Gpu, sample: Sample, containers: Sequence[GpuContainer]
    ) -> Iterator[PartitionReport]:
        total_slices = gpu.partitioning and gpu.partitioning.total_slices
        for number, partition in {part.ids[0]: part for part in gpu.partitions if part.ids}.items():
            uuids = {part.uuid for part in gpu.partitions if part.key == partition.key}
            yield PartitionReport(
                id=number,
                profile=partition.profile.name,
                size=round(partition.profile.slices / total_slices, 6) if total_slices else None,
                values=sample.partitions.get(number, {}),
                last_xid=self.monitor.last_xid(gpu.address, partition),
                containers=[container for container in containers if container.partition_uuid in uuids],
            )

    def _containers_by_address(self) -> dict[str, list[GpuContainer]]:
        state = self.store.state
        listed = state.usage.containers if state.usage else ()
        containers: dict[str, list[GpuContainer]] = {}
        for device, gpu in self.attribution.gpus_in_use(state):
            namespace, _, pod = device.pod.partition("/")
            uid = state.pods.get(device.pod, PodInfo()).uid or ""
            names = [(container, claim) for used, container, claim in listed if used == device]
            partition = partition_of(gpu, device.device)
            partition_uuid = (partition and partition.uuid) or ""
            # The kubelet does not list every device, and then the container and the claim are unknown.
            for container, claim in names or [("", "")]:
                containers.setdefault(gpu.address, []).append(
                    GpuContainer(
                        namespace, pod, container, uid, device.resource, device.device, claim, partition_uuid
                    )
                )
        return containers
