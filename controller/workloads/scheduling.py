"""Whether a DaemonSet's pod may be put on a node, by Kubernetes' rules."""

import re

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.controller.cache.views import NodeView
from gpuyard.kube.scheduling import selects_node, tolerates
from gpuyard.vendors.registry import vendor_profiles


def is_schedulable_on(pod: Json, node: NodeView) -> bool:
    taints = ({"key": key, "value": value, "effect": "NoSchedule"} for key, value in node.taints.items())
    tolerated = all(tolerates(pod.get("tolerations", ()), taint) for taint in taints)
    return tolerated and selects_node(pod, node.name, node.labels)


DRIVER_DEPENDENT_LABELS = re.compile(
    "|".join(
        [
            r"kmm\.node\.kubernetes\.io/.+\.ready",
            *(d.upstream.driver_label_pattern for d in vendor_profiles().values()),
        ]
    )
)


def agent_node_selector(spec: PolicySpec) -> dict[str, str]:
    given = {
        key: value for key, value in spec.node_selector.items() if not DRIVER_DEPENDENT_LABELS.fullmatch(key)
    }
    return {"kubernetes.io/os": "linux"} | given
