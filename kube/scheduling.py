"""Kubernetes' rules for where a pod may go."""

from collections.abc import Iterable, Mapping

from gpuyard.api.json_types import Json
from gpuyard.domain.label_selector import matches_requirement


def selects_node(pod: Json, name: str, labels: Mapping[str, str]) -> bool:
    """`pod` is its spec."""
    terms = required_node_terms(pod.get("affinity", {}))
    return pod.get("nodeSelector", {}).items() <= labels.items() and (
        not terms or matches_any_term(terms, name, labels)
    )


def runs_kubelet_1_34(node: Json) -> bool:
    """That release leaves a resource to a device plugin even where the node shows none of it."""
    return str(node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion", "")).startswith("v1.34.")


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


def tolerates(tolerations: Iterable[Json], taint: Json) -> bool:
    """A node's taint or a device's. One that keeps nothing off needs no toleration."""
    return taint["effect"] not in ("NoSchedule", "NoExecute") or any(
        own.get("effect", "") in ("", taint["effect"])
        and own.get("key", "") in ("", taint["key"])
        and (own.get("operator") == "Exists" or own.get("value", "") == taint.get("value", ""))
        for own in tolerations
    )
