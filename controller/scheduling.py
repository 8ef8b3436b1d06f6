"""Whether a DaemonSet's pod may be put on a node, by Kubernetes' rules."""

from gpuyard.controller.summaries import Node
from gpuyard.kube.client import Json
from gpuyard.kube.placement import selects_node, tolerates


def admits(pod: Json, node: Node) -> bool:
    taints = ({"key": key, "value": value, "effect": "NoSchedule"} for key, value in node.taints.items())
    tolerated = all(tolerates(pod.get("tolerations", ()), taint) for taint in taints)
    return tolerated and selects_node(pod, node.name, node.labels)
