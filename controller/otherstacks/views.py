"""What the controller keeps of the other stacks' DaemonSets, and of each Node's mode label."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpuyard.api.modes import MODE_LABEL, OBSERVED_FOR_LABEL, Mode
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.kube.objects import DaemonSet, KubeObject, Node, PodSpec
from gpuyard.kube.scheduling import selects_node
from gpuyard.vendors.other_stacks import RecognizedComponent, recognize_daemon_set
from gpuyard.vendors.stack_components import Role

_ROLES = (Role.DEVICE_PLUGIN, Role.DRA_DRIVER, Role.MIG_MANAGER, Role.FEATURE_DISCOVERY)


@dataclass(frozen=True)
class StackDaemonSetView:
    namespace: str
    name: str
    recognized: RecognizedComponent
    placement: PodSpec
    """The node selector and the affinity of its pods."""
    owner_groups: frozenset[str]
    """The API groups of its owners."""

    @classmethod
    def from_object(cls, daemon_set: DaemonSet) -> "StackDaemonSetView | None":
        recognized = recognize_daemon_set(daemon_set)
        if not (recognized and recognized.role in _ROLES):
            return None
        metadata = daemon_set["metadata"]
        pod = daemon_set["spec"]["template"]["spec"]
        return cls(
            metadata["namespace"],
            metadata["name"],
            recognized,
            {"nodeSelector": pod.get("nodeSelector", {}), "affinity": pod.get("affinity", {})},
            frozenset(owner["apiVersion"].partition("/")[0] for owner in metadata.get("ownerReferences", ())),
        )

    def runs_on(self, node: str, labels: Mapping[str, str]) -> bool:
        if self.recognized.switch_label:
            return self.recognized.component.is_switched_on(labels)
        return selects_node(self.placement, node, labels)


@dataclass(frozen=True)
class NodeModeView:
    name: str
    labels: Mapping[str, str]
    created: float
    """When the node joined, in seconds since 1970."""
    has_our_mode: bool
    """Whether its mode label is one that the controller has set, and that nobody has claimed since."""

    @classmethod
    def from_object(cls, node: Node) -> "NodeModeView":
        metadata = node["metadata"]
        labels = metadata.get("labels", {})
        is_marked = OBSERVED_FOR_LABEL in labels and labels.get(MODE_LABEL) == Mode.NONE
        return cls(
            metadata["name"],
            labels,
            parse_timestamp(metadata["creationTimestamp"]),
            has_our_mode=is_marked and not _has_other_mode_manager(node),
        )


def refuses_host_paths(namespace: KubeObject) -> bool | None:
    """Return True for a namespace in which no device plugin can run, and None for any other."""
    level = namespace["metadata"].get("labels", {}).get("pod-security.kubernetes.io/enforce")
    return level in ("baseline", "restricted") or None


def _has_other_mode_manager(node: Node) -> bool:
    """The controller writes the mode with its mark, and so does `migrate back`. A person writes it alone."""
    for entry in node["metadata"].get("managedFields", ()):
        written = entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:labels", {})
        if f"f:{MODE_LABEL}" in written and f"f:{OBSERVED_FOR_LABEL}" not in written:
            return True
    return False
