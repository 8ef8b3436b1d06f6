"""Says on which nodes the pods of the controller's DaemonSets run."""

import re

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.cache.views import NodeView
from gpuyard.kube.objects import PodSpec
from gpuyard.kube.scheduling import selects_node, tolerates
from gpuyard.vendors.registry import vendor_profiles

_KMM_READY_LABELS = r"kmm\.node\.kubernetes\.io/.+\.ready"
_VENDOR_DRIVER_LABELS = [profile.upstream.driver_label_pattern for profile in vendor_profiles().values()]

DRIVER_DEPENDENT_LABELS = re.compile("|".join([_KMM_READY_LABELS, *filter(None, _VENDOR_DRIVER_LABELS)]))
"""Matches the node labels that exist only while a GPU driver is loaded."""


def is_schedulable_on(pod: PodSpec, node: NodeView) -> bool:
    """Return whether Kubernetes would put a DaemonSet's pod with this spec on the node."""
    for key, value in node.taints.items():
        if not tolerates(pod.get("tolerations", ()), {"key": key, "value": value, "effect": "NoSchedule"}):
            return False
    return selects_node(pod, node.name, node.labels)


def agent_node_selector(spec: PolicySpec) -> dict[str, str]:
    """Return the policy's node selector, without the labels that depend on a loaded driver."""
    selector = {"kubernetes.io/os": "linux"}
    for key, value in spec.node_selector.items():
        if not DRIVER_DEPENDENT_LABELS.fullmatch(key):
            selector[key] = value
    return selector
