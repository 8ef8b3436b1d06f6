"""Works out what the GPUPartitionLayouts ask of each GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from gpuyard.domain.gpu import Gpu, Sharing
from gpuyard.domain.pci import pci_address, pci_id

MIG = "MIG"
SRIOV = "SR-IOV"
GROUP_FIELDS = {
    "vendor",
    "indexes",
    "slots",
    "deviceIDs",
    "migProfiles",
    "virtualFunctions",
    "whole",
    "sharing",
    "passthrough",
}
"""The fields of a layout's group. The agent does not import the CRD's model, which would slow its start."""


@dataclass(frozen=True)
class DesiredLayout:
    """What one GPU should look like."""

    source: str
    """The name of the GPUPartitionLayout that asks for it, or a node label as `key=value`."""
    generation: int = 0
    technology: str | None = None
    """MIG or SR-IOV. It is None for a whole GPU."""
    profiles: Mapping[str, int] = field(default_factory=dict)
    functions: int = 0
    sharing: Sharing | None = None
    passthrough: bool = False
    error: str | None = None
    """Why the source cannot be read."""
    source_pending: bool = False
    """Whether the source has yet to arrive, so that the whole GPU must not be allocated meanwhile."""
    keeps_partitions: bool = False
    """Whether the source says nothing about this GPU's partitions."""


@dataclass(frozen=True)
class Layout:
    """A GPUPartitionLayout."""

    name: str
    generation: int
    created: str
    node_selector: Mapping[str, str]
    groups: Sequence[Mapping[str, Any]]

    @classmethod
    def from_object(cls, body: Mapping[str, Any]) -> Self:
        metadata = body["metadata"]
        return cls(
            name=metadata["name"],
            generation=metadata["generation"],
            created=metadata["creationTimestamp"],
            node_selector=body["spec"].get("nodeSelector", {}),
            groups=body["spec"].get("gpus", ()),
        )

    def desired_for(self, gpu: Gpu, index: int, technology: str) -> DesiredLayout | None:
        """Return what the first group that selects the GPU asks of it.

        `index` is the GPU's position among its vendor's GPUs, and `technology` is how those are partitioned.
        """
        for group in self.groups:
            if _selects(group, gpu, index, technology):
                return self._desired_by(group)
        return None

    def _desired_by(self, group: Mapping[str, Any]) -> DesiredLayout:
        # An unknown field may narrow the group's GPUs, so ignoring it could repartition all the others.
        if unknown := group.keys() - GROUP_FIELDS:
            error = f"nothing is changed, since only another release knows the field {min(unknown)!r:.60}"
            return DesiredLayout(self.name, self.generation, error=error)
        technology = _technology_of(group)
        sharing = group.get("sharing")
        return DesiredLayout(
            self.name,
            self.generation,
            technology,
            profiles=group.get("migProfiles", {}),
            functions=group.get("virtualFunctions", 0),
            sharing=Sharing(sharing.get("shares"), sharing.get("memoryMiB")) if sharing else None,
            passthrough=group.get("passthrough", False),
            keeps_partitions=not (technology or group.get("whole") or group.get("passthrough")),
        )


def desired_by_address(
    layouts: Sequence[Layout], labels: Mapping[str, str], gpus: Sequence[Gpu], technology: str
) -> dict[str, DesiredLayout]:
    """Return the desired layouts of one vendor's GPUs, which are given in PCI order, by PCI address.

    `labels` are the node's. If several layouts select a GPU, the oldest wins.
    """
    found: dict[str, DesiredLayout] = {}
    for layout in sorted(layouts, key=lambda layout: (layout.created, layout.name), reverse=True):
        if layout.node_selector.items() <= labels.items():
            for index, gpu in enumerate(gpus):
                if desired := layout.desired_for(gpu, index, technology):
                    found[gpu.address] = desired
    return found


def _technology_of(group: Mapping[str, Any]) -> str | None:
    if "migProfiles" in group:
        return MIG
    return SRIOV if "virtualFunctions" in group else None


def _selects(group: Mapping[str, Any], gpu: Gpu, index: int, technology: str) -> bool:
    if group.get("vendor", gpu.vendor) != gpu.vendor:
        return False
    if "indexes" in group and index not in group["indexes"]:
        return False
    if "slots" in group and gpu.address not in map(pci_address, group["slots"]):
        return False
    if "deviceIDs" in group and pci_id(gpu.pci.device_id) not in group["deviceIDs"]:
        return False
    wanted = _technology_of(group)
    if not wanted:
        return True
    # A group that names no GPUs skips those that cannot be partitioned.
    names_gpus = any(key in group for key in ("indexes", "slots", "deviceIDs"))
    return wanted == technology and (names_gpus or gpu.partitioning is not None)
