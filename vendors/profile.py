"""The half of a vendor that does no I/O."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import MigStrategy
from gpuyard.domain.attributes import Attributes
from gpuyard.domain.device_config import DeviceConfig, VfioNodes
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.labels import Labels
from gpuyard.domain.partitions.layouts import DesiredLayout
from gpuyard.domain.telemetry import GpuReport, Series
from gpuyard.vendors.upstream import UpstreamNames


class VendorProfile(Protocol):
    """The names that this vendor's own stack uses, so that workloads run unedited."""

    vendor: str
    driver: str
    compute_api: str
    upstream: UpstreamNames

    def device_name(self, gpu: Gpu) -> str:
        """A DNS label that follows the PCI address. `api.partitions.names` has those of a card's forms."""

    def plugin_device(self, gpu: Gpu) -> tuple[str, str] | None:
        """Its resource and ID in device plugin mode; None if it cannot be named. The ID suits CDI."""

    def monitoring_resources(self, gpu: Gpu) -> Sequence[str]:
        """The resources that show this GPU to a pod without occupying it."""

    def attributes(self, gpu: Gpu, *, faulty: bool = False) -> Attributes: ...

    def exporter_metrics(self, report: GpuReport) -> Iterable[Series]:
        """Under the names of the vendor's own exporter."""

    def capacity(self, gpu: Gpu) -> Mapping[str, str]: ...

    def node_labels(
        self, gpus: Sequence[Gpu], machine: str | None, strategy: MigStrategy | None = None
    ) -> Labels:
        """Node labels for this vendor's GPUs, of which there is one at least. `strategy` is dp mode's."""

    def layouts_from_label(
        self, name: str, file: str | GpuyardError | None, cards: Sequence[Gpu]
    ) -> Mapping[str, DesiredLayout]:
        """What the stack's `layout_label` asks for, by PCI address. `file` may define more names."""

    def parse_config(self, parameters: object) -> DeviceConfig | None:
        """A claim's opaque config; None if the vendor ignores it. Raises GpuyardError, naming the field."""

    def vfio_nodes(self, gpu: Gpu, config: DeviceConfig) -> VfioNodes: ...

    def gpus_allocated_as(self, resource: str, device: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        """Which of `gpus` a pod holds that got `device` from another plugin: all, if it cannot be told.

        `resource` is any DRA driver's name or any device plugin's resource name.
        """
