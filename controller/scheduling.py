"""Whether a DaemonSet's pod may be put on a node, by Kubernetes' rules."""

from gpuyard.api.labels import meets
from gpuyard.controller.summaries import Node
from gpuyard.kube.client import Json


def admits(pod: Json, node: Node) -> bool:
    terms = required_terms(pod.get("affinity", {}))
    return (
        pod.get("nodeSelector", {}).items() <= node.labels.items()
        and (not terms or any(_matches(term, node) for term in terms))
        and all(
            any(_tolerates(t, *taint) for t in pod.get("tolerations", [])) for taint in node.taints.items()
        )
    )


def required_terms(affinity: Json) -> list[Json]:
    required = affinity.get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution", {})
    return list(required.get("nodeSelectorTerms", []))


def _matches(term: Json, node: Node) -> bool:
    results = [meets(requirement, node.labels) for requirement in term.get("matchExpressions", [])]
    results += [
        meets(requirement, {"metadata.name": node.name}) for requirement in term.get("matchFields", [])
    ]
    return bool(results) and all(results)


def _tolerates(toleration: Json, key: str, value: str) -> bool:
    return (
        toleration.get("effect", "") in ("", "NoSchedule")
        and toleration.get("key", "") in ("", key)
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == value)
    )
