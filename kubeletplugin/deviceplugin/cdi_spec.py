"""The CDI spec for one vendor's extended resources. Only the leading agent writes it.

Unlike a claim's spec, it names every GPU, because the kubelet never says when a pod has finished with one.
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
        profile = hardware.profile
        self._backend = hardware.backend
        self._host = settings.host
        self._by_path = settings.config.by_path.get(profile.vendor, ByPath.SINGLE)
        self._kind = f"gpuyard.{profile.driver}/plugin"
        self._path = settings.cdi_dir / f"gpuyard.{profile.driver}-plugin.json"

    def device_id(self, device: PluginDevice) -> str:
        return f"{self._kind}={device.cdi_name}"

    def write(self, resources: Mapping[str, PluginDevices]) -> None:
        edits_by_name = {}
        for devices in resources.values():
            for device in devices.values():
                if device.cdi_name in edits_by_name or any(gpu.problem for gpu in device.gpus):
                    continue
                with suppress(
                    GpuyardError
                ):  # A GPU that has just gone must not cost the others their entries.
                    edits_by_name[device.cdi_name] = self._edits(device)
        if not edits_by_name:
            self.remove()
            return
        for edits in edits_by_name.values():
            user_namespaces.make_host_nodes(self._host, edits.nodes)
        shared = user_namespaces.with_hook(self._host, self._backend.shared_edits())
        spec = specs.render_spec(self._kind, shared, edits_by_name)
        with suppress(FileNotFoundError):
            if self._path.read_bytes() == spec:
                return
        replace_file(str(self._path), spec)

    def remove(self) -> None:
        remove_file(str(self._path))

    def _edits(self, device: PluginDevice) -> ContainerEdits:
        gpu_edits = [self._backend.device_edits(gpu, admin=device.is_monitoring) for gpu in device.gpus]
        nodes = [node for edits in gpu_edits for node in edits.nodes]
        mounts = [mount for edits in gpu_edits for mount in edits.mounts]
        env = [variable for edits in gpu_edits for variable in edits.env]
        if self._by_path is not ByPath.SINGLE:
            nodes = [node for node in nodes if not node.path.startswith(BY_PATH)]
        if self._by_path is ByPath.ALL and self._host.path(BY_PATH).is_dir():
            mounts.append(Mount(self._host.runtime_path(self._host.path(BY_PATH)), BY_PATH))
        return ContainerEdits(tuple(nodes), tuple(mounts), tuple(env))
