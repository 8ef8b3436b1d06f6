"""Wires up what the agent reports about its GPUs and their pods. No pod waits for any of it."""

from collections.abc import Iterator, Mapping
from functools import partial

from aiohttp.typedefs import Handler
from prometheus_client import Metric

from gpuyard.kube.client import Client
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.journal.recorder import JournalRecorder
from gpuyard.kubeletplugin.journal.server import JournalServer
from gpuyard.kubeletplugin.journal.store import FILE_NAME, JournalStore
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.metrics.collector import AgentCollector
from gpuyard.kubeletplugin.metrics.server import MetricsServer
from gpuyard.kubeletplugin.nvsentinel import metrics as nvsentinel_metrics
from gpuyard.kubeletplugin.nvsentinel.metadata_file import MetadataFile
from gpuyard.kubeletplugin.physicalgpu.publisher import PhysicalGpuPublisher
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution
from gpuyard.kubeletplugin.pods.event_reporter import PodEventReporter
from gpuyard.kubeletplugin.pods.process_owner import process_owner
from gpuyard.kubeletplugin.pods.tracker import PodTracker
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder


class Reporting:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        client: Client,
        events: EventRecorder,
        pod_resources: PodResources,
        hardware: Mapping[str, VendorHardware],
        monitor: HealthMonitor,
    ) -> None:
        profiles = [vendor.profile for vendor in hardware.values()]
        attribution = GpuAttribution(profiles)
        self.physical_gpus = PhysicalGpuPublisher(settings.host, store, client, hardware, monitor)
        self.pod_tracker = PodTracker(settings, store, client, events, pod_resources, attribution)
        pod_events = PodEventReporter(settings, store, events, attribution, pod_resources.loop)
        monitor.event_listeners.append(pod_events.on_driver_event)
        self._metadata_file = MetadataFile(settings, store, hardware.values())
        self.recorder = JournalRecorder(
            JournalStore(settings.state_dir / FILE_NAME, store.name),
            store,
            pod_resources.loop,
            attribution,
            settings.inventory.agent_pod or f"host/{store.name}",
            UtilizationTracker(settings.config.check_interval_seconds),
            partial(process_owner, settings.host),
        )
        self._journal_server = JournalServer(
            store, client, self.recorder, self.pod_tracker, attribution, monitor, hardware.values()
        )
        self.metrics = AgentCollector(store, profiles, monitor, attribution, [self._nvsentinel_metrics])
        self._metrics_server = MetricsServer(client, self.metrics)
        monitor.event_listeners.append(self.recorder.record_driver_event)
        monitor.on_check = self.recorder.record_samples
        self.loops = [
            self.physical_gpus.loop,
            self.pod_tracker.loop,
            pod_events.loop,
            self._metadata_file.loop,
            self.recorder.loop,
        ]

    def handlers(self) -> dict[str, Handler]:
        """Return the HTTP endpoints, by path. What each answers depends on the caller's token."""
        return {"/metrics": self._metrics_server.handle, **self._journal_server.handlers()}

    def _nvsentinel_metrics(self) -> Iterator[Metric]:
        return nvsentinel_metrics.collect(self.pod_tracker, self._metadata_file)
