"""What a vendor's own stack puts in a cluster, as far as ours has to match it or keep clear of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.domain.device_config import DeviceKind


@dataclass(frozen=True)
class PciMatch:
    vendor_id: int
    classes: Sequence[int]
    device_ids: Sequence[int] = ()
    """Empty for any."""


@dataclass(frozen=True)
class FeatureRule:
    """Node labels for NFD to set where any of `cards` is, and any of `modules` if some are given."""

    name: str
    labels: Mapping[str, str]
    pci_matches: Sequence[PciMatch]
    modules: Sequence[str] = ()


@dataclass(frozen=True)
class UpstreamNames:
    class_device_type: str | None
    """The `type` of the devices in the DeviceClass that has the driver's name; None for all."""
    class_resource: str
    """The extended resource that stands for that class."""
    gpu_resources: Sequence[str]
    """The device plugin's resources for whole GPUs."""
    plugin_resource_pattern: str
    """A regular expression for all that the vendor's own plugin may offer GPUs as."""
    plugin_socket_pattern: str
    """The same for the names of its sockets."""
    pci_matches: Sequence[PciMatch]
    feature_rules: Sequence[FeatureRule]
    driver_label_pattern: str
    """A regular expression for the node labels that exist only while a driver is loaded."""
    passthrough_resources: Sequence[str] = ()
    """The resources for whole GPUs that go to a virtual machine."""
    partition_technology: str = ""
    """The technology."""
    partition_class: tuple[str, str] | None = None
    """The name of the DeviceClass for partitions, and their `type`."""
    partition_resource_prefix: str | None = None
    """How the names of the device plugin's resources for them start."""
    layout_label: str | None = None
    """The node label that asks for a layout. The one with `.state` after it answers."""
    vfio_class: str | None = None
    """The name of the DeviceClass for passthrough."""
    vfio_device_type: str | None = None
    """The `type` of its devices. None if it has the ordinary ones, and asking for the class is what tells."""
    validation_stages: Sequence[str] = ()
    """Of its validation, after the driver and injection."""
    driver_process_pattern: str = ""
    """A regular expression for the names of the driver's own daemons, which end with it."""
    upgrade_label_pattern: str = ""
    """A regular expression for each node label, as `key=value`, that is set while it replaces the driver."""
    pause_label_pattern: str = ""
    """The same for those by which it stops its own clients of the driver. They can outlast the stack."""
    mps_configs: Mapping[DeviceKind, Mapping[str, object]] = field(default_factory=dict)
    """The opaque parameters that ask for MPS."""
    harmless_xids: frozenset[int] = frozenset()
    """Those that the vendor does not blame on the card."""

    def is_partition_resource(self, resource: str) -> bool:
        return bool(self.partition_resource_prefix and resource.startswith(self.partition_resource_prefix))

    def is_served_resource(self, resource: str) -> bool:
        """Whether our own device plugin may."""
        return resource in self.gpu_resources or self.is_partition_resource(resource)

    def is_gpu_resource(self, resource: str) -> bool:
        return re.fullmatch(self.plugin_resource_pattern, resource) is not None
