"""The scheduler's rules for node selectors, node affinity and taints."""

from collections.abc import Iterable, Mapping

from gpuyard.api.json_types import Json
from gpuyard.domain.label_selector import matches_requirement
from gpuyard.kube.objects import Node, PodSpec, Taint, Toleration


def selects_node(spec: PodSpec, name: str, labels: Mapping[str, str]) -> bool:
    """Return whether a node with this name and these labels passes the pod's selector and affinity."""
    if not spec.get("nodeSelector", {}).items() <= labels.items():
        return False
    terms = required_node_terms(spec.get("affinity", {}))
    return not terms or matches_any_term(terms, name, labels)


def runs_kubelet_1_34(node: Node) -> bool:
    """Kubernetes 1.34 leaves a resource to a device plugin even where the node advertises none of it."""
    return node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion", "").startswith("v1.34.")


def required_node_terms(affinity: Json) -> list[Json]:
    required = affinity.get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution", {})
    return list(required.get("nodeSelectorTerms", []))


def matches_any_term(terms: Iterable[Json], name: str, labels: Mapping[str, str]) -> bool:
    def matches(term: Json) -> bool:
        results = [
            matches_requirement(requirement, labels) for requirement in term.get("matchExpressions", [])
        ]
        results += [
            matches_requirement(requirement, {"metadata.name": name})
            for requirement in term.get("matchFields", [])
        ]
        return bool(results) and all(results)

    return any(map(matches, terms))


def tolerates(tolerations: Iterable[Toleration], taint: Taint) -> bool:
    """Return whether a pod may go past a node's or a device's taint. Only two effects keep pods off."""
    return taint["effect"] not in ("NoSchedule", "NoExecute") or any(
        toleration.get("effect", "") in ("", taint["effect"])
        and toleration.get("key", "") in ("", taint["key"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
        for toleration in tolerations
    )
