"""Whether a DaemonSet's pod may be put on a node, by Kubernetes' rules."""

from collections.abc import Mapping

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
    results = [_meets(requirement, node.labels) for requirement in term.get("matchExpressions", [])]
    results += [
        _meets(requirement, {"metadata.name": node.name}) for requirement in term.get("matchFields", [])
    ]
    return bool(results) and all(results)


def _meets(requirement: Json, facts: Mapping[str, str]) -> bool:
    value, values = facts.get(requirement["key"]), requirement.get("values", [])
    operator: str = requirement["operator"]
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        actual, bound = int(value or ""), int(values[0])
    except (ValueError, IndexError):
        return False
    return actual > bound if operator == "Gt" else actual < bound


def _tolerates(toleration: Json, key: str, value: str) -> bool:
    return (
        toleration.get("effect", "") in ("", "NoSchedule")
        and toleration.get("key", "") in ("", key)
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == value)
    )
