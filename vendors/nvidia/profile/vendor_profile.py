"""NVIDIA's `VendorProfile`: the names that its DRA driver and device plugin use."""

import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import MigStrategy
from gpuyard.domain.attributes import Attributes, Version, mebibytes, memory_capacity
from gpuyard.domain.device_config import DeviceConfig, VfioNodes
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.kernel_log.events import LineParser
from gpuyard.domain.labels import Labels
from gpuyard.domain.partitions import names
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.domain.pci import pci_id
from gpuyard.domain.plugin_config import ParsedPluginConfig
from gpuyard.domain.serials import serial_labels
from gpuyard.domain.telemetry import GpuReport
from gpuyard.vendors.nvidia.profile import device_plugin_config, mig_parted
from gpuyard.vendors.nvidia.profile.claim_config import read_config
from gpuyard.vendors.nvidia.profile.node_labels import feature_labels, partition_resource
from gpuyard.vendors.nvidia.profile.readings import VENDOR
from gpuyard.vendors.nvidia.profile.upstream import DRIVER, MONITORING_RESOURCE, RESOURCE, UPSTREAM
from gpuyard.vendors.profile import VendorProfile

if TYPE_CHECKING:
    from prometheus_client import Metric


class NvidiaProfile(VendorProfile):
    vendor = VENDOR
    driver = DRIVER
    compute_api = "CUDA"
    upstream = UPSTREAM
    plugin_config_label = device_plugin_config.CONFIG_LABEL

    def device_name(self, gpu: Gpu) -> str:
        name = "gpu-" + re.sub(r"[:.]", "-", gpu.address)
        if gpu.passthrough:
            return name + names.VFIO_SUFFIX
        if gpu.partition:
            name = names.device_name(name, gpu.partition)
        return names.replica_name(name, gpu.replica)

    def plugin_device(self, gpu: Gpu) -> tuple[str, str] | None:
        resource = partition_resource(gpu.partition) if gpu.partition else RESOURCE
        device_id = gpu.partition.uuid if gpu.partition else gpu.uuid
        if not device_id:
            return None
        return resource, device_id if gpu.replica is None else f"{device_id}::{gpu.replica}"

    def is_replica_id(self, device_id: str, gpu: Gpu) -> bool:
        return device_id.startswith(f"{gpu.partition.uuid if gpu.partition else gpu.uuid}::")

    def parse_plugin_config(self, name: str, text: str | bytes) -> ParsedPluginConfig:
        return device_plugin_config.parse(name, text)

    def monitoring_resources(self, gpu: Gpu) -> Sequence[str]:
        return (MONITORING_RESOURCE,)

    def attributes(self, gpu: Gpu, *, faulty: bool = False) -> Attributes:
        if gpu.passthrough:
            return _vfio_attributes(gpu)
        identity = {"type": str(gpu.type), "uuid": gpu.uuid or ""}
        if partition := gpu.partition:
            identity = {
                "type": "mig",
                "uuid": partition.uuid or "",
                "parentUUID": gpu.uuid or "",
                "profile": partition.name,
            }
        return {
            **identity,
            "productName": gpu.product_name or "",
            "brand": gpu.details.get("brand", "Unknown"),
            "architecture": gpu.architecture or "Unknown",
            "cudaComputeCapability": Version(gpu.compute_capability),
            "driverVersion": Version(gpu.driver_version),
            "cudaDriverVersion": Version(gpu.compute_api_version),
            "addressingMode": gpu.details.get("addressingMode"),
        }

    def exporter_metrics(self, reports: Sequence[GpuReport]) -> "Iterable[Metric]":
        # Only the agent serves metrics, and importing prometheus-client would slow every other command.
        from gpuyard.vendors.nvidia.profile.metrics import collect

        return collect(reports)

    def kernel_log_parser(self) -> LineParser:
        # Compiling the patterns would slow every command that reads no log.
        from gpuyard.vendors.nvidia.profile.kernel_log import NvidiaLineParser

        return NvidiaLineParser()

    def capacity(self, gpu: Gpu) -> Mapping[str, str]:
        if gpu.passthrough:
            size = gpu.pci.iommu and gpu.pci.iommu.addressable_mib
            return {"addressableMemory": mebibytes(size)} if size else {}
        resources = gpu.partition.profile.resources if gpu.partition else {}
        return memory_capacity(gpu) | {
            name.replace("-e", "E"): str(count) for name, count in resources.items()
        }

    def node_labels(
        self, gpus: Sequence[Gpu], machine: str | None, strategy: MigStrategy | None = None
    ) -> Labels:
        serials = [
            (gpu.chassis_serial or "N/A", gpu.serial or "N/A") for gpu in gpus if gpu.identity == "card"
        ]
        return {**feature_labels(gpus, machine, strategy), **serial_labels(serials)}

    def layouts_from_label(
        self, name: str, file: str | bytes | GpuyardError | None, gpus: Sequence[Gpu]
    ) -> Mapping[str, DesiredLayout]:
        return mig_parted.desired_layouts(name, file, gpus)

    def parse_config(self, parameters: object) -> DeviceConfig | None:
        return read_config(parameters)

    def vfio_nodes(self, gpu: Gpu, config: DeviceConfig) -> VfioNodes:
        if config.prefer_iommufd and gpu.pci.iommu and gpu.pci.iommu.has_iommufd:
            return VfioNodes.DEVICE | VfioNodes.IOMMUFD if config.api_device else VfioNodes.DEVICE
        return VfioNodes.GROUP | VfioNodes.CONTAINER if config.api_device else VfioNodes.GROUP

    def gpus_allocated_as(self, resource: str, device: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        if resource == self.driver:
            minor = re.fullmatch(r"gpu-([0-9]+)(-mig-.+)?", device)
            named = [gpu for gpu in gpus if minor and f"/dev/nvidia{minor[1]}" in gpu.nodes]
            return (
                named or [gpu for gpu in gpus if self.device_name(gpu) == names.gpu_name_of(device)] or gpus
            )
        # A device plugin may rename its resource and number its replicas, but the ID keeps the UUID.
        named = [gpu for gpu in gpus if (gpu.uuid and gpu.uuid in device) or gpu.address == device]
        named += [gpu for gpu in gpus if any(part.uuid and part.uuid in device for part in gpu.partitions)]
        if device.startswith("GPU-"):  # If no GPU has this UUID, it was a GPU that has since gone.
            return named
        # NVIDIA's network adapters have resources under nvidia.com too, so only some names count.
        return named or (gpus if re.match(r"nvidia\.com/(p?gpu|mig-)", resource) else ())


def _vfio_attributes(gpu: Gpu) -> Attributes:
    return {
        "type": "vfio",
        "uuid": str(uuid.uuid5(uuid.NAMESPACE_DNS, gpu.address)),
        "productName": gpu.product_name or "",
        "vendorID": pci_id(gpu.pci.vendor_id),
        "deviceID": pci_id(gpu.pci.device_id) or "",
        "iommuFDEnabled": bool(gpu.pci.iommu and gpu.pci.iommu.has_iommufd),
    }


PROFILE = NvidiaProfile()
