"""What a GPUPartitionLayout asks of each card."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from gpuyard.domain.gpu import Gpu, Sharing
from gpuyard.domain.pci import pci_address, pci_id

MIG, SRIOV = "MIG", "SR-IOV"
GROUP_FIELDS = {
    *("vendor", "indexes", "slots", "deviceIDs"),
    *("migProfiles", "virtualFunctions", "whole", "sharing", "passthrough"),
}
"""The agent does not import the model, which would cost it pydantic."""


@dataclass(frozen=True)
class DesiredLayout:
    source: str
    """A layout's name, or a node label as `key=value`."""
    generation: int = 0
    technology: str | None = None
    """None for a whole card."""
    profiles: Mapping[str, int] = field(default_factory=dict)
    functions: int = 0
    sharing: Sharing | None = None
    passthrough: bool = False
    error: str | None = None
    """Why the source cannot be read."""
    source_pending: bool = False
    """Whether it has yet to arrive, so that the whole card must not be given away meanwhile."""
    keeps_partitions: bool = False
    """The source has nothing to say of this card's partitions."""


@dataclass(frozen=True)
class Layout:
    name: str
    generation: int
    created: str
    node_selector: Mapping[str, str]
    groups: Sequence[Mapping[str, Any]]

    @classmethod
    def from_object(cls, body: Mapping[str, Any]) -> Self:
        metadata, spec = body["metadata"], body["spec"]
        identity = metadata["name"], metadata["generation"], metadata["creationTimestamp"]
        return cls(*identity, spec.get("nodeSelector", {}), spec.get("gpus", ()))

    def desired_for(self, gpu: Gpu, index: int, technology: str) -> DesiredLayout | None:
        """`technology` is that of the card's vendor, and `index` its place among that vendor's cards."""
        facts = {"indexes": index, "slots": gpu.address, "deviceIDs": pci_id(gpu.pci.device_id)}
        for group in self.groups:
            wanted = MIG if "migProfiles" in group else SRIOV if "virtualFunctions" in group else None
            given = {key: group[key] for key in facts if key in group}
            given |= {"slots": list(map(pci_address, given["slots"]))} if "slots" in given else {}
            # A group that names no card passes over those that cannot be partitioned.
            able = not wanted or (wanted == technology and (given or gpu.partitioning))
            if able and gpu.vendor == group.get("vendor", gpu.vendor):  # noqa: SIM102
                if all(facts[key] in values for key, values in given.items()):
                    return self._desired_by(group, wanted)
        return None

    def _desired_by(self, group: Mapping[str, Any], technology: str | None) -> DesiredLayout:
        # The field may narrow the group's cards, so going on without it could repartition all the others.
        if unknown := group.keys() - GROUP_FIELDS:
            flaw = f"nothing is changed, since only another release knows the field {min(unknown)!r:.60}"
            return DesiredLayout(self.name, self.generation, error=flaw)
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
    layouts: Sequence[Layout], labels: Mapping[str, str], cards: Sequence[Gpu], technology: str
) -> dict[str, DesiredLayout]:
    """By PCI address, for one vendor's cards in PCI order. The oldest layout that has a card wins."""
    shapes: dict[str, DesiredLayout] = {}
    for layout in sorted(layouts, key=lambda layout: (layout.created, layout.name), reverse=True):
        if layout.node_selector.items() <= labels.items():
            found = {
                gpu.address: layout.desired_for(gpu, index, technology) for index, gpu in enumerate(cards)
            }
            shapes |= {address: shape for address, shape in found.items() if shape}
    return shapes
