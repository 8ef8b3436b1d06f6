"""The CDI spec of one vendor's extended resources. Only the leading agent touches it.

Unlike a claim's, it names every GPU: the kubelet never says when a pod has finished with one.
"""

from collections.abc import Mapping
from contextlib import suppress

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import ByPath
from gpuyard.domain.container_edits import ContainerEdits, Mount
from gpuyard.kubeletplugin.cdi import specs, user_namespaces
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.deviceplugin.resources import PluginDevice, PluginDevices
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.storage.atomic import remove_file, replace_file
from gpuyard.vendors.hardware.pci import BY_PATH


class PluginCdiSpec:
    def __init__(self, settings: Settings, hardware: VendorHardware) -> None:
        dialect = hardware.profile
        self._adapter = hardware.backend
        self._host = settings.host
        self._by_path = settings.config.by_path.get(dialect.vendor, ByPath.SINGLE)
        self._kind = f"gpuyard.{dialect.driver}/plugin"
        self._path = settings.cdi_dir / f"gpuyard.{dialect.driver}-plugin.json"

    def device_id(self, device: PluginDevice) -> str:
        return f"{self._kind}={device.cdi_name}"

    def write(self, resources: Mapping[str, PluginDevices]) -> None:
        named = {}
        for device in (device for devices in resources.values() for device in devices.values()):
            # One that has just gone must not cost the others their entries.
            with suppress(GpuyardError):
                if device.cdi_name not in named and not any(gpu.problem for gpu in device.gpus):
                    named[device.cdi_name] = self._edits(device)
        if not named:
            return self.remove()
        for edits in named.values():
            user_namespaces.make_host_nodes(self._host, edits.nodes)
        shared = user_namespaces.with_hook(self._host, self._adapter.shared_edits())
        spec = specs.render_spec(self._kind, shared, named)
        with suppress(FileNotFoundError):
            if self._path.read_bytes() == spec:
                return None
        return replace_file(str(self._path), spec)

    def remove(self) -> None:
        remove_file(str(self._path))

    def _edits(self, device: PluginDevice) -> ContainerEdits:
        parts = [self._adapter.device_edits(gpu, admin=device.is_monitoring) for gpu in device.gpus]
        nodes = [node for part in parts for node in part.nodes]
        mounts = [mount for part in parts for mount in part.mounts]
        if self._by_path is not ByPath.SINGLE:
            nodes = [node for node in nodes if not node.path.startswith(BY_PATH)]
        if self._by_path is ByPath.ALL and (folder := self._host.path(BY_PATH)).is_dir():
            mounts.append(Mount(self._host.runtime_path(folder), BY_PATH))
        return ContainerEdits(tuple(nodes), tuple(mounts), tuple(name for part in parts for name in part.env))
