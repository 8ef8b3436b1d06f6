"""The names that a vendor's own Kubernetes components use: its DRA driver, device plugin and operator.

gpuyard publishes the same names so that workloads run unedited, and recognizes those components by them.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.domain.device_config import DeviceKind
from gpuyard.domain.plugin_config import SHARED_SUFFIX
from gpuyard.vendors.stack_components import OperatorConventions, StackComponent


@dataclass(frozen=True)
class PciMatch:
    """Selects PCI devices by their IDs."""

    vendor_id: int
    classes: Sequence[int]
    device_ids: Sequence[int] = ()
    """An empty list matches every device ID."""


@dataclass(frozen=True)
class FeatureRule:
    """A rule for Node Feature Discovery, which sets `labels` on the nodes with a matching PCI device."""

    name: str
    labels: Mapping[str, str]
    pci_matches: Sequence[PciMatch]
    modules: Sequence[str] = ()
    """If any are given, one of these kernel modules must be loaded too."""


@dataclass(frozen=True)
class DriverInjection:
    """How the vendor's container toolkit is asked to put the user-space driver into a container.

    An agent that only observes, beside the vendor's own components, can reach the driver that way.
    """

    cdi_annotation_prefix: str
    """The domain of the pod annotation that the toolkit's NRI plugin reads."""
    cdi_device: str
    """The CDI device that stands for every GPU."""
    runtime_env: Mapping[str, str]
    """The variables that ask the vendor's container runtime for every GPU."""


@dataclass(frozen=True, kw_only=True)
class UpstreamNames:
    """Only the first two fields are required. A `*_pattern` is a regular expression for a whole string."""

    pci_matches: Sequence[PciMatch]
    """The PCI devices that are the vendor's GPUs."""
    class_resource: str
    """The extended resource that stands for the DeviceClass which is named after the driver."""
    class_device_type: str | None = None
    """The `type` attribute of that DeviceClass's devices. None selects every type."""

    # The device plugin
    gpu_resources: Sequence[str] = ()
    """The extended resources for whole GPUs in device plugin mode."""
    plugin_resource_pattern: str = ""
    """Matches every extended resource under which the vendor's own plugin may advertise GPUs."""
    plugin_socket_pattern: str = ""
    """Matches the file names of that plugin's sockets."""

    # Node labels and taints
    feature_rules: Sequence[FeatureRule] = ()
    driver_label_pattern: str = ""
    """Matches the node labels that exist only while a driver is loaded."""
    node_label_prefixes: Sequence[str] = ()
    """The prefixes of all node labels that the vendor's components use."""
    manual_label_prefixes: Sequence[str] = ()
    """The prefixes of those among them that an administrator sets, and that do not describe the hardware."""
    discovered_label_pattern: str = ""
    """Matches the labels that the vendor's feature discovery writes. By default, all but the manual ones."""
    node_taint: str | None = None
    """The key of the taint that the vendor's GPU nodes conventionally have."""

    # Partitions and sharing
    partition_technology: str = ""
    """How the vendor's GPUs are partitioned, such as `MIG`. It is empty if they cannot be."""
    partition_profile_pattern: str = ""
    """Matches the names of the sizes of partition, such as `1g.10gb`."""
    partition_class: tuple[str, str] | None = None
    """The name of the DeviceClass for partitions, and the `type` attribute of its devices."""
    partition_resource_prefix: str | None = None
    """The prefix of the extended resources for partitions."""
    layout_label: str | None = None
    """The node label that asks for a layout. The label with `.state` appended reports the progress."""
    unpartitioned_layout: str | None = None
    """The value of `layout_label` that asks for whole GPUs."""
    mps_configs: Mapping[DeviceKind, Mapping[str, object]] = field(default_factory=dict)
    """The opaque parameters with which a claim asks for the Multi-Process Service."""

    # Passthrough to virtual machines
    passthrough_resources: Sequence[str] = ()
    """The extended resources for GPUs that go to a virtual machine."""
    vfio_class: str | None = None
    """The name of the DeviceClass for passthrough."""
    vfio_device_type: str | None = None
    """The `type` attribute of that class's devices.

    None means that the class has the ordinary devices, and that a claim asks for VFIO by naming the class.
    """
    vfio_drivers: Sequence[str] = ("vfio-pci",)
    """The kernel drivers that a GPU may be bound to for passthrough."""

    # Running beside the vendor's components, or taking over from them
    stack_components: Sequence[StackComponent] = ()
    """What the vendor's operator, its charts and the clouds run on a node. The first that matches counts."""
    operator: OperatorConventions | None = None
    other_dra_drivers: Sequence[str] = ()
    """The further driver names that the vendor's DRA driver serves, and that gpuyard does not."""
    upgrade_label_pattern: str = ""
    """Matches each node label, as `key=value`, that the operator sets while it replaces the driver."""
    pause_label_pattern: str = ""
    """Matches each node label, as `key=value`, by which the operator stops its own clients of the driver.

    These labels can remain after the operator has been removed.
    """
    driver_injection: DriverInjection | None = None
    oci_hook_file: str | None = None
    """The name of the file with which the vendor's container toolkit installs its OCI hook."""

    # The driver
    driver_process_pattern: str = ""
    """Matches the process names of the driver's own daemons, which stop with it."""
    validation_stages: Sequence[str] = ()
    """The stages that a validation runs after the stages `driver` and `injection`."""
    harmless_xids: frozenset[int] = frozenset()
    """The driver's error numbers (Xids) that the vendor does not blame on the GPU."""

    def is_discovered_label(self, key: str) -> bool:
        """Return whether the node label describes the hardware, and so goes with whoever wrote it."""
        if self.discovered_label_pattern:
            return bool(re.fullmatch(self.discovered_label_pattern, key))
        is_manual = key.startswith(tuple(self.manual_label_prefixes))
        return key.startswith(tuple(self.node_label_prefixes)) and not is_manual

    def is_partition_resource(self, resource: str) -> bool:
        return bool(self.partition_resource_prefix and resource.startswith(self.partition_resource_prefix))

    def is_served_resource(self, resource: str) -> bool:
        """Return whether gpuyard's device plugin may serve this extended resource."""
        whole_gpus = resource.removesuffix(SHARED_SUFFIX)
        return whole_gpus in self.gpu_resources or self.is_partition_resource(resource)

    def is_gpu_resource(self, resource: str) -> bool:
        """Return whether any device plugin, ours or the vendor's, may advertise GPUs as this resource."""
        return resource in self.gpu_resources or bool(re.fullmatch(self.plugin_resource_pattern, resource))
