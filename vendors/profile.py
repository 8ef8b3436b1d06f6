"""`VendorProfile`: the half of a vendor that does no I/O. The agent, controller and plugin all use it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import MigStrategy
from gpuyard.domain.attributes import Attributes, memory_capacity
from gpuyard.domain.device_config import DeviceConfig, VfioNodes
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.kernel_log.events import LineParser
from gpuyard.domain.labels import Labels
from gpuyard.domain.partitions import names
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.domain.plugin_config import ParsedPluginConfig
from gpuyard.domain.telemetry import GpuReport
from gpuyard.vendors.upstream import UpstreamNames

if TYPE_CHECKING:
    from prometheus_client import Metric


class VendorProfile:
    """How a vendor's GPUs are named and described in Kubernetes.

    A vendor sets the first four attributes. Every method has a default; a vendor overrides those for which
    its own DRA driver, device plugin or exporter has a convention, so that existing workloads run unedited.
    """

    vendor: str
    """The name of the vendor's folder, such as `nvidia`."""
    driver: str
    """The name of the DRA driver, and of the vendor's DeviceClass, such as `gpu.nvidia.com`."""
    compute_api: str
    """The name of the vendor's compute API, such as `CUDA`."""
    upstream: UpstreamNames
    plugin_config_label: str | None = None
    """The node label that names a config of the vendor's device plugin, which `parse_plugin_config` reads."""

    def device_name(self, gpu: Gpu) -> str:
        """Return the device's name in a ResourceSlice: a DNS label that is derived from the PCI address."""
        return names.replica_name("gpu-" + re.sub(r"[:.]", "-", gpu.address), gpu.replica)

    def attributes(self, gpu: Gpu, *, faulty: bool = False) -> Attributes:
        """Return the device's attributes in the driver's own domain. Those under gpuyard.dev are added."""
        return {}

    def capacity(self, gpu: Gpu) -> Mapping[str, str]:
        """Return the device's capacities in a ResourceSlice, as quantities."""
        return memory_capacity(gpu)

    def parse_config(self, parameters: object) -> DeviceConfig | None:
        """Parse the parameters of a claim's opaque config, or return None if the vendor ignores them.

        Invalid parameters raise a GpuyardError that names the field.
        """
        return None

    def plugin_device(self, gpu: Gpu) -> tuple[str, str] | None:
        """Return the device's extended resource and ID in device plugin mode, or None if it has none.

        The ID must be valid as the name of a CDI device.
        """
        resources = self.upstream.gpu_resources
        return (resources[0], self.device_name(gpu)) if resources else None

    def is_replica_id(self, device_id: str, gpu: Gpu) -> bool:
        """Return whether a device plugin's ID names a replica, of any number, of this GPU or partition."""
        return False

    def parse_plugin_config(self, name: str, text: str | bytes) -> ParsedPluginConfig:
        """Parse one config in the format of the vendor's device plugin, or raise a GpuyardError."""
        raise GpuyardError(f"the vendor {self.vendor} has no device plugin configs")

    def monitoring_resources(self, gpu: Gpu) -> Sequence[str]:
        """Return the extended resources that show this GPU to a pod without allocating it."""
        return ()

    def gpus_allocated_as(self, resource: str, device: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        """Return which of `gpus` a pod has if the kubelet reports that it was allocated `device`.

        `resource` is the name of any DRA driver or extended resource, ours or not. If the resource is this
        vendor's and the device is not recognized, return all of `gpus`, so that none is allocated twice.
        """
        if resource != self.driver and resource not in self.upstream.gpu_resources:
            return ()
        return [gpu for gpu in gpus if self.device_name(gpu) == names.base_name(device)] or gpus

    def node_labels(
        self, gpus: Sequence[Gpu], machine: str | None, strategy: MigStrategy | None = None
    ) -> Labels:
        """Return the vendor's own labels for a node that has `gpus`, of which there is at least one.

        `machine` is the node's product name. `strategy` is the policy's MIG strategy, and is given only
        if the node serves extended resources.
        """
        return {}

    def exporter_metrics(self, reports: Sequence[GpuReport]) -> "Iterable[Metric]":
        """Return the GPUs' metrics under the names that the vendor's own exporter uses."""
        return ()

    def kernel_log_parser(self) -> LineParser | None:
        """Return a new parser for the lines that the vendor's drivers write to the kernel's log."""
        return None

    def layouts_from_label(
        self, name: str, file: str | bytes | GpuyardError | None, gpus: Sequence[Gpu]
    ) -> Mapping[str, DesiredLayout]:
        """Return the layout, by PCI address, that the value `name` of `upstream.layout_label` asks for.

        `file` is the text of a file that defines more names, or the error from reading that file.
        """
        return {}

    def vfio_nodes(self, gpu: Gpu, config: DeviceConfig) -> VfioNodes:
        """Return which VFIO device nodes a container gets for a GPU that is passed through."""
        nodes = VfioNodes.GROUP | VfioNodes.CONTAINER
        if gpu.pci.iommu and gpu.pci.iommu.has_iommufd:
            nodes |= VfioNodes.DEVICE
        return nodes
