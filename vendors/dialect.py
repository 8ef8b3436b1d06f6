"""The half of a vendor that does no I/O."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from gpuyard.api.attributes import Attributes
from gpuyard.api.configs import Config, VfioNodes
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu
from gpuyard.api.labels import Labels
from gpuyard.api.modes import MigStrategy
from gpuyard.api.partitions.shapes import Shape
from gpuyard.api.telemetry import Report, Series
from gpuyard.vendors.stack import Stack


class Dialect(Protocol):
    """The names that this vendor's own stack uses, so that workloads run unedited."""

    vendor: str
    driver: str
    compute_api: str
    stack: Stack

    def device_name(self, gpu: Gpu) -> str:
        """A DNS label that follows the PCI address. `api.partitions.names` has those of a card's forms."""

    def plugin_device(self, gpu: Gpu) -> tuple[str, str] | None:
        """Its resource and ID in device plugin mode; None if it cannot be named. The ID suits CDI."""

    def monitoring_resources(self, gpu: Gpu) -> Sequence[str]:
        """The resources that show this GPU to a pod without occupying it."""

    def attributes(self, gpu: Gpu, *, faulty: bool = False) -> Attributes: ...

    def metrics(self, report: Report) -> Iterable[Series]:
        """Under the names of the vendor's own exporter."""

    def capacity(self, gpu: Gpu) -> Mapping[str, str]: ...

    def labels(self, gpus: Sequence[Gpu], machine: str | None, strategy: MigStrategy | None = None) -> Labels:
        """Node labels for this vendor's GPUs, of which there is one at least. `strategy` is dp mode's."""

    def labelled_shapes(
        self, name: str, file: str | GpuyardError | None, cards: Sequence[Gpu]
    ) -> Mapping[str, Shape]:
        """What the stack's `layout_label` asks for, by PCI address. `file` may define more names."""

    def read_config(self, parameters: object) -> Config | None:
        """A claim's opaque config; None if the vendor ignores it. Raises GpuyardError, naming the field."""

    def vfio_nodes(self, gpu: Gpu, config: Config) -> VfioNodes: ...

    def held_by(self, resource: str, device: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        """Which of `gpus` a pod holds that got `device` from another plugin: all, if it cannot be told.

        `resource` is any DRA driver's name or any device plugin's resource name.
        """
