"""The names that Intel's DRA driver, device plugin and NFD rules use."""

import re
from collections.abc import Iterable, Mapping, Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import MigStrategy
from gpuyard.domain.attributes import Attributes, memory_capacity
from gpuyard.domain.device_config import DeviceConfig, VfioNodes
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.labels import Labels, common_value
from gpuyard.domain.partitions import names
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.domain.pci import pci_id
from gpuyard.domain.telemetry import GpuReport, Series
from gpuyard.vendors.intel.profile.metrics import series
from gpuyard.vendors.intel.profile.models import ARC_A, FLEX, MAX, MODELS, VENDOR
from gpuyard.vendors.intel.profile.upstream import (
    DRIVER,
    DRIVER_LABEL,
    KERNEL_DRIVERS,
    PCI_LABEL,
    UPSTREAM,
    product_label,
)
from gpuyard.vendors.profile import VendorProfile

_FAMILY_LABELS = {ARC_A: "A_Series", FLEX: "Flex_Series", MAX: "Max_Series"}


class IntelProfile:
    vendor = VENDOR
    driver = DRIVER
    compute_api = "oneAPI"
    upstream = UPSTREAM

    def device_name(self, gpu: Gpu) -> str:
        card = re.sub(r"[:.]", "-", f"{gpu.address}-{pci_id(gpu.pci.device_id or 0)}")
        return names.replica_name(card, gpu.replica)

    def plugin_device(self, gpu: Gpu) -> tuple[str, str] | None:
        cards = [node.removeprefix("/dev/dri/") for node in gpu.nodes if node.startswith("/dev/dri/card")]
        named = cards and gpu.pci.driver in KERNEL_DRIVERS
        share = 0 if gpu.replica is None else gpu.replica + 1  # So that 0 always means the whole card.
        return (f"{DRIVER}/{gpu.pci.driver}", f"{cards[0]}-{share}") if named else None

    def monitoring_resources(self, gpu: Gpu) -> Sequence[str]:
        return f"{DRIVER}/monitoring", f"{DRIVER}/{gpu.pci.driver}_monitoring"

    def attributes(self, gpu: Gpu, *, faulty: bool = False) -> Attributes:
        model = MODELS.get(gpu.pci.device_id)
        return {
            "type": gpu.type,
            "model": model.name if model else "Unknown",
            "family": model.family.name if model else "Unknown",
            "driver": gpu.pci.driver or "",
            "sriov": gpu.details.get("sriov", False),
            "pciId": pci_id(gpu.pci.device_id) or "",
            "health": "Unhealthy" if faulty or gpu.problem else "Healthy",
            "pciAddress": gpu.address,
            "pciRoot": (gpu.pci.root or "").partition(":")[2],
        }

    def exporter_metrics(self, report: GpuReport) -> Iterable[Series]:
        return series(report)

    def capacity(self, gpu: Gpu) -> Mapping[str, str]:
        # Intel's driver always publishes the memory, and selectors written for it read that unguarded.
        return {"memory": "0", **memory_capacity(gpu), "millicores": "1k"}

    def node_labels(
        self, gpus: Sequence[Gpu], machine: str | None, strategy: MigStrategy | None = None
    ) -> Labels:
        labels: dict[str, str | int | None] = {
            PCI_LABEL: True,
            DRIVER_LABEL: any(gpu.pci.driver in KERNEL_DRIVERS for gpu in gpus) or None,
            "gpu.intel.com/device.count": len(gpus),
        }
        if model := common_value(MODELS.get(gpu.pci.device_id) for gpu in gpus):
            labels["gpu.intel.com/product"] = product_label(model)
            labels["gpu.intel.com/family"] = _FAMILY_LABELS.get(model.family)
            labels["gpu.intel.com/architecture"] = model.family.architecture
        return labels

    def layouts_from_label(
        self, name: str, file: str | GpuyardError | None, cards: Sequence[Gpu]
    ) -> Mapping[str, DesiredLayout]:
        return {}

    def parse_config(self, parameters: object) -> DeviceConfig | None:
        """Intel's driver reads no opaque config, so claims written for it may carry anything."""
        return None

    def vfio_nodes(self, gpu: Gpu, config: DeviceConfig) -> VfioNodes:
        modern = gpu.pci.iommu and gpu.pci.iommu.has_iommufd
        return VfioNodes.GROUP | VfioNodes.CONTAINER | (VfioNodes.DEVICE if modern else VfioNodes.NONE)

    def gpus_allocated_as(self, resource: str, device: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        if resource == self.driver:
            return [gpu for gpu in gpus if self.device_name(gpu) == names.base_name(device)] or gpus
        if resource in UPSTREAM.gpu_resources:
            card = f"/dev/dri/{device.partition('-')[0]}"
            # A card number that no GPU has was that of one which has gone.
            unknown = () if re.fullmatch(r"card[0-9]+-[0-9]+", device) else gpus
            return [gpu for gpu in gpus if card in gpu.nodes] or unknown
        return ()


PROFILE: VendorProfile = IntelProfile()
