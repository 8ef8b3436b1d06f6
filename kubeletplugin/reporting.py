"""Puts the agent's inventory together."""

from collections.abc import Mapping
from functools import partial

from gpuyard.api.json_types import Json
from gpuyard.domain.gpu import MIB
from gpuyard.domain.telemetry import Measure
from gpuyard.kube.client import Client
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.journal import store
from gpuyard.kubeletplugin.journal.recorder import JournalRecorder
from gpuyard.kubeletplugin.journal.server import JournalServer
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.nvsentinel.metadata_file import MetadataFile
from gpuyard.kubeletplugin.physicalgpu.publisher import PhysicalGpuPublisher
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution
from gpuyard.kubeletplugin.pods.tracker import PodTracker
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder

_READINGS = {
    "busy": Measure.BUSY,
    "memoryUsedBytes": Measure.MEMORY_USED,
    "celsius": Measure.CORE_TEMPERATURE,
    "watts": Measure.POWER,
}


class Reporting:
    def __init__(
        self,
        settings: Settings,
        node: StateStore,
        client: Client,
        events: EventRecorder,
        pods: PodResources,
        hardware: Mapping[str, VendorHardware],
        monitor: HealthMonitor,
    ) -> None:
        self.attribution = attribution = GpuAttribution([own.profile for own in hardware.values()])
        file = store.JournalStore(settings.state_dir / store.FILE_NAME, node.name)
        self.physical_gpus = PhysicalGpuPublisher(settings.host, node, client, hardware, monitor)
        self.pod_tracker = PodTracker(settings, node, client, events, pods, attribution)
        self.metadata = MetadataFile(settings, node, hardware.values())
        source = settings.inventory.agent_pod or f"host/{node.name}"
        self.recorder = JournalRecorder(
            file,
            node,
            pods.loop,
            attribution,
            source,
            UtilizationTracker(settings.health.check_interval_seconds),
        )
        readings = partial(_readings, node, attribution, monitor)
        self.server = JournalServer(
            node.name, client, self.recorder, self.pod_tracker, hardware.values(), readings
        )
        monitor.on_application_fault = self.recorder.record_application_fault
        monitor.on_check = self.recorder.record_samples
        self.loops = [
            self.physical_gpus.watch_loop,
            *(part.loop for part in (self.physical_gpus, self.pod_tracker, self.metadata, self.recorder)),
        ]


def _readings(node: StateStore, attribution: GpuAttribution, monitor: HealthMonitor) -> Json:
    held, gpus = attribution.gpus_in_use(node.state), []
    for gpu in node.state.whole_gpus:
        values = monitor.recent_sample(gpu.address).values
        pods = sorted({use.pod for use, own in held if gpu.address in (own.address, own.parent)})
        about = {
            "slot": gpu.address,
            "model": gpu.product_name,
            "memoryBytes": gpu.memory_mib and gpu.memory_mib * MIB,
        }
        gpus.append(about | {"pods": pods} | {key: values.get(name) for key, name in _READINGS.items()})
    return {"gpus": gpus}
