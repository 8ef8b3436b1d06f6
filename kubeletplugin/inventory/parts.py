"""Puts the agent's inventory together."""

from collections.abc import Mapping

from gpuyard.daemon.events import Events
from gpuyard.kube.client import Client
from gpuyard.kubeletplugin.hardware import Hardware
from gpuyard.kubeletplugin.health.monitor import Monitor
from gpuyard.kubeletplugin.inventory import journal
from gpuyard.kubeletplugin.inventory.catalog import Catalog
from gpuyard.kubeletplugin.inventory.gate import Gate
from gpuyard.kubeletplugin.inventory.metadata import MetadataFile
from gpuyard.kubeletplugin.inventory.recorder import Recorder
from gpuyard.kubeletplugin.inventory.tenants import Tenants
from gpuyard.kubeletplugin.inventory.usage import Attribution
from gpuyard.kubeletplugin.podresources import PodResources
from gpuyard.kubeletplugin.settings import Settings
from gpuyard.kubeletplugin.state import Node


class Inventory:
    def __init__(
        self,
        settings: Settings,
        node: Node,
        client: Client,
        events: Events,
        pods: PodResources,
        hardware: Mapping[str, Hardware],
        monitor: Monitor,
    ) -> None:
        self.attribution = attribution = Attribution([own.dialect for own in hardware.values()])
        file = journal.Journal(settings.state_dir / journal.FILE_NAME, node.name)
        self.catalog = Catalog(settings.host, node, client, hardware, monitor)
        self.tenants = Tenants(settings, node, client, events, pods, attribution)
        self.metadata = MetadataFile(settings, node, hardware.values())
        source = settings.inventory.own_pod or f"host/{node.name}"
        self.recorder = Recorder(file, node, pods.chore, attribution, source)
        self.gate = Gate(node.name, client, self.recorder, self.tenants, hardware.values())
        monitor.on_application_fault = self.recorder.blame_holders
        self.chores = [
            self.catalog.watch_chore,
            *(part.chore for part in (self.catalog, self.tenants, self.metadata, self.recorder)),
        ]
