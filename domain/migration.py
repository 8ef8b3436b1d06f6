"""Decides whether a workload that relies on a device plugin will still run after a move to DRA."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Dependency:
    """An extended resource or a node label that a workload relies on."""

    name: str
    works_under_dra: bool
    explanation: str


@dataclass(frozen=True)
class MigrationPlanner:
    plugin_resources: Collection[str]
    """The resources that device plugins advertise on the nodes that would move."""
    class_by_resource: Mapping[str, str]
    """The DeviceClass that serves each extended resource under DRA."""
    dra_serves_resources: bool
    """Whether the feature gate DRAExtendedResource is on."""
    generated_labels: Collection[str]
    """The labels on those nodes that a vendor's software has written."""
    kept_labels: Collection[str]
    """The labels that gpuyard writes on those nodes in dra mode."""

    def dependencies(self, resources: Iterable[str], selected_labels: Iterable[str]) -> list[Dependency]:
        """Judge those of a pod's extended resources and node selector keys that the move affects."""
        affected_resources = sorted(name for name in resources if name in self.plugin_resources)
        affected_labels = sorted(key for key in selected_labels if key in self.generated_labels)
        return [*map(self._judge_resource, affected_resources), *map(self._judge_label, affected_labels)]

    def _judge_resource(self, resource: str) -> Dependency:
        if resource not in self.class_by_resource:
            return Dependency(
                resource, False, "no DeviceClass serves this resource; use a claim, or a GPUClass's resource"
            )
        if not self.dra_serves_resources:
            return Dependency(resource, False, "needs the feature gate DRAExtendedResource")
        return Dependency(resource, True, f"served by the class {self.class_by_resource[resource]}")

    def _judge_label(self, key: str) -> Dependency:
        if key in self.kept_labels:
            return Dependency(key, True, "the label stays")
        return Dependency(key, False, "gpuyard does not write this label in dra mode")
