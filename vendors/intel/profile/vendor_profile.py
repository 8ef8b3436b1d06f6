"""Intel's `VendorProfile`: the names that its DRA driver, device plugin and NFD rules use."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuyard.api.modes import MigStrategy
from gpuyard.domain.attributes import Attributes, memory_capacity
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.kernel_log.events import LineParser
from gpuyard.domain.labels import Labels, common_value
from gpuyard.domain.partitions import names
from gpuyard.domain.pci import pci_id
from gpuyard.domain.telemetry import GpuReport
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

if TYPE_CHECKING:
    from prometheus_client import Metric

_FAMILY_LABELS = {ARC_A: "A_Series", FLEX: "Flex_Series", MAX: "Max_Series"}


class IntelProfile(VendorProfile):
    """Intel's DRA driver reads no opaque config, so a claim's config is ignored here too."""

    vendor = VENDOR
    driver = DRIVER
    compute_api = "oneAPI"
    upstream = UPSTREAM

    def device_name(self, gpu: Gpu) -> str:
        name = re.sub(r"[:.]", "-", f"{gpu.address}-{pci_id(gpu.pci.device_id or 0)}")
        return names.replica_name(name, gpu.replica)

    def plugin_device(self, gpu: Gpu) -> tuple[str, str] | None:
        cards = [node.removeprefix("/dev/dri/") for node in gpu.nodes if node.startswith("/dev/dri/card")]
        if not cards or gpu.pci.driver not in KERNEL_DRIVERS:
            return None
        share = 0 if gpu.replica is None else gpu.replica + 1  # 0 always means the whole GPU.
        return f"{DRIVER}/{gpu.pci.driver}", f"{cards[0]}-{share}"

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

    def exporter_metrics(self, reports: Sequence[GpuReport]) -> "Iterable[Metric]":
        # Only the agent serves metrics, and importing prometheus-client would slow every other command.
        from gpuyard.vendors.intel.profile.metrics import collect

        return collect(reports)

    def kernel_log_parser(self) -> LineParser:
        # Compiling the patterns would slow every command that reads no log.
        from gpuyard.vendors.intel.profile.kernel_log import IntelLineParser

        return IntelLineParser()

    def capacity(self, gpu: Gpu) -> Mapping[str, str]:
        # Intel's DRA driver always publishes `memory`, so selectors written for it do not check that it
        # exists.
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

    def gpus_allocated_as(self, resource: str, device: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        if resource == self.driver:
            return [gpu for gpu in gpus if self.device_name(gpu) == names.base_name(device)] or gpus
        if resource in UPSTREAM.gpu_resources:
            card = f"/dev/dri/{device.partition('-')[0]}"
            # If no GPU has this /dev/dri/card number, the device was a GPU that has since gone.
            unknown = () if re.fullmatch(r"card[0-9]+-[0-9]+", device) else gpus
            return [gpu for gpu in gpus if card in gpu.nodes] or unknown
        return ()


PROFILE = IntelProfile()
