"""Recognizes the DaemonSets and pods of the GPU stacks that gpuyard replaces."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from gpuyard.api.labels import MANAGED_BY
from gpuyard.kube.objects import DaemonSet, Pod, PodSpec
from gpuyard.vendors.registry import vendor_profiles
from gpuyard.vendors.stack_components import Role, StackComponent

_KUBELET_PLUGIN_FOLDER = re.compile("/(device-plugins|plugins_registry)/?$")
_OUR_NAME_PREFIX = "gpuyard-"


@dataclass(frozen=True)
class RecognizedComponent:
    vendor: str
    component: StackComponent
    switch_label: str | None
    """The label that takes these pods off a node. It is None if no operator runs them, as with a chart's."""

    @property
    def role(self) -> Role:
        return self.component.role

    @property
    def clashes(self) -> bool:
        return self.component.clash is not None


@cache
def stack_components() -> tuple[tuple[str, StackComponent], ...]:
    """Return every known component with its vendor's name, in the order in which they are tried."""
    return tuple(
        (vendor, component)
        for vendor, profile in vendor_profiles().items()
        for component in profile.upstream.stack_components
    )


def switch_labels(*roles: Role) -> list[str]:
    """Return the switch labels of the components with these roles, or of all components if none is given."""
    labels = (part.switch_label for _, part in stack_components() if not roles or part.role in roles)
    return list(dict.fromkeys(filter(None, labels)))


def clashing_switch_labels() -> list[str]:
    """Return the switch labels that have to be off on a node that gpuyard serves."""
    labels = (component.switch_label for _, component in stack_components() if component.clash)
    return list(dict.fromkeys(filter(None, labels)))


def recognize_daemon_set(daemon_set: DaemonSet) -> RecognizedComponent | None:
    metadata = daemon_set["metadata"]
    template = daemon_set["spec"]["template"]
    labels = template.get("metadata", {}).get("labels", {}) | metadata.get("labels", {})
    return _recognize(metadata["name"], labels, template["spec"])


def recognize_pod(pod: Pod) -> RecognizedComponent | None:
    """Recognize a static pod, or one that a DaemonSet has made. The DaemonSet need not exist any more."""
    metadata = pod["metadata"]
    labels = metadata.get("labels", {})
    is_static = "kubernetes.io/config.mirror" in metadata.get("annotations", {})
    if not (is_static or "pod-template-generation" in labels):
        return None
    return _recognize(metadata["name"], labels, pod["spec"])


def _recognize(name: str, labels: Mapping[str, str], spec: PodSpec) -> RecognizedComponent | None:
    is_ours = labels.get("app.kubernetes.io/name", "").startswith(_OUR_NAME_PREFIX)
    if is_ours or MANAGED_BY.items() <= labels.items():
        return None
    containers = [container["name"] for container in spec["containers"]]
    names = [name, *containers, *(container.get("image", "") for container in spec["containers"])]
    host_paths = (volume.get("hostPath", {}).get("path", "") for volume in spec.get("volumes", ()))
    can_register = any(map(_KUBELET_PLUGIN_FOLDER.search, host_paths))

    by_switch, by_name = [], []
    for vendor, component in stack_components():
        if component.only_container and containers != [component.only_container]:
            continue
        is_named = any(re.search(component.name_pattern, text) for text in names)
        # People also use the switches to put DaemonSets of their own on GPU nodes, so a switch is not enough.
        if component.switch_label in spec.get("nodeSelector", {}):
            if is_named or (component.role.advertises_gpus and can_register):
                by_switch.append(RecognizedComponent(vendor, component, component.switch_label))
        elif is_named and (can_register or not component.role.advertises_gpus):
            by_name.append(RecognizedComponent(vendor, component, None))
    return next(iter(by_switch + by_name), None)
