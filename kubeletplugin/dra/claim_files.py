"""Renders a prepared claim's files for the container runtime: its CDI spec and its device metadata."""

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
        """Return the edits that every claim of the vendor gets, such as the driver's libraries."""
        return user_namespaces.with_hook(self._host, hardware.backend.shared_edits())

    def render(
        self,
        hardware: VendorHardware,
        claim: PreparedClaim,
        gpus: Sequence[Gpu],
        driver_edits: Callable[[], ContainerEdits],
    ) -> ClaimFiles:
        devices = []
        for device, gpu in zip(claim.devices, gpus, strict=True):
            edits = hardware.container_edits(claim, device, gpu)
            user_namespaces.make_host_nodes(self._host, edits.nodes)
            mounts = device_metadata.mounts(self._metadata_folder, claim, device.name)
            devices.append((device, replace(edits, mounts=edits.mounts + mounts)))
        if all(device.vfio for device in claim.devices):  # A virtual machine brings its own driver.
            shared = user_namespaces.with_hook(self._host, ContainerEdits())
        else:
            shared = driver_edits()
        spec = specs.render_claim_spec(claim.key, shared, devices, mps_pod.edits(hardware, claim, gpus))
        return ClaimFiles(spec, device_metadata.render(claim, gpus, self._pool))
