"""What a prepared claim has on disk for the container runtime: its CDI spec, and the files that it mounts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.gpu import Gpu
from gpuyard.kubeletplugin.allocations import PreparedClaim
from gpuyard.kubeletplugin.cdi import device_metadata, specs, user_namespaces
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.deviceconfig import mps_pod
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware


@dataclass(frozen=True)
class ClaimFiles:
    spec: bytes
    metadata: device_metadata.MetadataFiles


class ClaimRenderer:
    def __init__(self, settings: Settings) -> None:
        self._host = settings.host
        self._pool = settings.node_name
        self._metadata_folder = settings.state_dir / device_metadata.FOLDER

    def driver_edits(self, hardware: VendorHardware) -> ContainerEdits:
        """They are the same for every claim, so a prepare works them out while it waits for its claim."""
        return user_namespaces.with_hook(self._host, hardware.backend.shared_edits())

    def render(
        self,
        hardware: VendorHardware,
        hold: PreparedClaim,
        gpus: Sequence[Gpu],
        driver_edits: Callable[[], ContainerEdits],
    ) -> ClaimFiles:
        devices = []
        for device, gpu in zip(hold.devices, gpus, strict=True):
            edits = hardware.container_edits(hold, device, gpu)
            user_namespaces.make_host_nodes(self._host, edits.nodes)
            mounts = device_metadata.mounts(self._metadata_folder, hold, device.name)
            devices.append(replace(edits, mounts=edits.mounts + mounts))
        # A virtual machine brings its own driver.
        only_vfio = all(device.vfio for device in hold.devices)
        shared = user_namespaces.with_hook(self._host, ContainerEdits()) if only_vfio else driver_edits()
        for_mps = mps_pod.edits(hardware, hold, gpus)
        spec = specs.render_claim_spec(hold.key, shared, zip(hold.devices, devices, strict=True), for_mps)
        return ClaimFiles(spec, device_metadata.render(hold, gpus, self._pool))
