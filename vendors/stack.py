"""What a vendor's own stack puts in a cluster, as far as ours has to match it or keep clear of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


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
    cards: Sequence[PciMatch]
    modules: Sequence[str] = ()


@dataclass(frozen=True)
class Stack:
    class_type: str | None
    """The `type` of the devices in the DeviceClass that has the driver's name; None for all."""
    class_resource: str
    """The extended resource that stands for that class."""
    resources: Sequence[str]
    """The device plugin's resources for whole GPUs."""
    plugin_resources: str
    """A regular expression for all that the vendor's own plugin may offer GPUs as."""
    plugin_sockets: str
    """The same for the names of its sockets."""
    cards: Sequence[PciMatch]
    feature_rules: Sequence[FeatureRule]
    driver_labels: str
    """A regular expression for the node labels that exist only while a driver is loaded."""
    passthrough_resources: Sequence[str] = ()
    """The resources for whole GPUs that go to a virtual machine."""

    def offers_gpus_as(self, resource: str) -> bool:
        return re.fullmatch(self.plugin_resources, resource) is not None
