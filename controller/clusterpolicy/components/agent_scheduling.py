"""Decides which nodes run the agent, without ever removing it from a node whose pods have claims."""

from typing import cast

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MIGRATING_TAINT, UNVALIDATED_TAINT
from gpuyard.controller.clusterpolicy.components.nfd import GPU_LABEL, selects_agents
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.workloads.scheduling import (
    DRIVER_DEPENDENT_LABELS,
    agent_node_selector,
    is_schedulable_on,
)
from gpuyard.kube import kinds
from gpuyard.kube.consumers import GpuConsumer
from gpuyard.kube.objects import PodSpec, Toleration
from gpuyard.kube.scheduling import required_node_terms


def scheduling_fields(snapshot: Snapshot) -> Json:
    """Return the pod's scheduling fields. The stored ones stay while the desired ones would strand a pod."""
    desired = desired_scheduling(snapshot)
    stored = snapshot.agent_pod
    if stored and stranded_consumers(snapshot):
        return {key: value for key, value in stored.items() if key in desired}
    return dict(desired)


def desired_scheduling(snapshot: Snapshot) -> PodSpec:
    """Return the node selector, the tolerations and the affinity that the policy asks for."""
    selector = agent_node_selector(snapshot.spec)
    if _can_select_by_nfd_label(snapshot):
        selector |= GPU_LABEL
    return {
        "nodeSelector": selector,
        "tolerations": _tolerations(snapshot.spec),
        "affinity": _affinity(snapshot.spec),
    }


def ignored_selectors(spec: PolicySpec) -> dict[str, str]:
    """Return the reason for each label that is left out of the selector or the affinity, by its path.

    The agent is needed most when a driver has failed, which is just when such a label is removed.
    """
    paths = [f"spec.nodeSelector[{k}]" for k in spec.node_selector if DRIVER_DEPENDENT_LABELS.fullmatch(k)]
    for term in required_node_terms(spec.affinity.stored() if spec.affinity else {}):
        for expression in term.get("matchExpressions", []):
            if _needs_loaded_driver(expression):
                paths.append(f"spec.{spec.resource_registration}.affinity[{expression['key']}]")
    return dict.fromkeys(paths, "the label depends on a loaded driver, so the agent is not selected by it")


def deselected_nodes(snapshot: Snapshot) -> set[str]:
    """Return the nodes that have the agent now, and would lose it under the policy."""
    desired = desired_scheduling(snapshot)
    stored = snapshot.agent_pod
    if not stored or desired.items() <= stored.items():
        return set()
    return {
        name
        for name, node in snapshot.nodes.items()
        if is_schedulable_on(stored, node) and not is_schedulable_on(desired, node)
    }


def stranded_consumers(snapshot: Snapshot) -> list[GpuConsumer]:
    """Return the pods with claims on the deselected nodes. They could not terminate without the agent."""
    if not snapshot.consumers:
        return []
    nodes = deselected_nodes(snapshot)
    return [consumer for consumer in snapshot.consumers if consumer.node in nodes]


def _can_select_by_nfd_label(snapshot: Snapshot) -> bool:
    """Running agents must not be removed just because NFD has not labelled their nodes yet."""
    if not (snapshot.spec.use_nfd_labeling and snapshot.serves(kinds.NODE_FEATURE_RULE)):
        return False
    if not snapshot.agent_pod or selects_agents(snapshot):
        return True
    return all(GPU_LABEL.items() <= node.labels.items() for node in snapshot.gpu_nodes)


def _tolerations(spec: PolicySpec) -> list[Toleration]:
    if not spec.tolerations:
        return [{"operator": "Exists"}]
    # Pods that a taint evicts cannot terminate without the agent. The first toleration that matches counts.
    tolerations: list[Toleration] = [{"operator": "Exists", "effect": "NoExecute"}]
    tolerations += [cast(Toleration, toleration.stored()) for toleration in spec.tolerations]
    tolerations.append({"key": MIGRATING_TAINT, "operator": "Exists"})  # The move waits for the agent.
    if spec.validation.gate:
        tolerations.append({"key": UNVALIDATED_TAINT, "operator": "Exists"})
    return tolerations


def _affinity(spec: PolicySpec) -> Json:
    affinity = spec.affinity.stored() if spec.affinity else {}
    # An expression is replaced and not removed, because an empty term would match no node.
    always_true = {"key": "kubernetes.io/os", "operator": "Exists"}
    for term in required_node_terms(affinity):
        for index, expression in enumerate(term.get("matchExpressions", ())):
            if _needs_loaded_driver(expression):
                term["matchExpressions"][index] = always_true
    return affinity


def _needs_loaded_driver(expression: Json) -> bool:
    """An expression that avoids such a label is harmless, because it still matches when the label goes."""
    requires_label = expression["operator"] not in ("NotIn", "DoesNotExist")
    return requires_label and bool(DRIVER_DEPENDENT_LABELS.fullmatch(expression["key"]))
