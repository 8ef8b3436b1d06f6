"""Which nodes the agent runs on."""

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import UNVALIDATED_TAINT
from gpuyard.controller.clusterpolicy.components.nfd import GPU_LABEL, selects_agents
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.consumers import GpuConsumer
from gpuyard.controller.workloads.scheduling import (
    DRIVER_DEPENDENT_LABELS,
    agent_node_selector,
    is_schedulable_on,
)
from gpuyard.kube import kinds
from gpuyard.kube.scheduling import required_node_terms


def scheduling_fields(snapshot: Snapshot) -> Json:
    """The pod's fields. They stay as they are while the new ones would strand a pod."""
    new, stored = desired_scheduling(snapshot), snapshot.agent_pod
    return (
        {key: stored[key] for key in new if key in stored} if stored and stranded_consumers(snapshot) else new
    )


def ignored_selectors(spec: PolicySpec) -> dict[str, str]:
    """The agent is most needed when a driver has failed, which is just when such a label goes."""
    reason = "the label depends on a loaded driver, so the agent is not selected by it"
    paths = [
        f"spec.nodeSelector[{key}]" for key in spec.node_selector if DRIVER_DEPENDENT_LABELS.fullmatch(key)
    ]
    affinity = spec.affinity.stored() if spec.affinity else {}
    keys = [
        e["key"]
        for term in required_node_terms(affinity)
        for e in term.get("matchExpressions", [])
        if _by_driver(e)
    ]
    paths += [f"spec.{spec.resource_registration}.affinity[{key}]" for key in keys]
    return dict.fromkeys(paths, reason)


def deselected_nodes(snapshot: Snapshot) -> set[str]:
    """The nodes that the policy would take the agent from."""
    new, stored = desired_scheduling(snapshot), snapshot.agent_pod
    if not stored or new.items() <= stored.items():
        return set()
    return {
        name
        for name, node in snapshot.nodes.items()
        if is_schedulable_on(stored, node) and not is_schedulable_on(new, node)
    }


def stranded_consumers(snapshot: Snapshot) -> list[GpuConsumer]:
    nodes = deselected_nodes(snapshot) if snapshot.consumers else ()
    return [holder for holder in snapshot.consumers if holder.node in nodes]


def desired_scheduling(snapshot: Snapshot) -> Json:
    spec, tolerated = snapshot.spec, [toleration.stored() for toleration in snapshot.spec.tolerations]
    gate = [{"key": UNVALIDATED_TAINT, "operator": "Exists"}] if tolerated and spec.validation.gate else []
    return {
        "nodeSelector": agent_node_selector(spec) | (GPU_LABEL if _trusts_nfd(snapshot) else {}),
        # Pods that a taint evicts cannot end without the agent. The first toleration that matches counts.
        "tolerations": [
            {"operator": "Exists"} | ({"effect": "NoExecute"} if tolerated else {}),
            *tolerated,
            *gate,
        ],
        "affinity": _affinity(spec),
    }


def _trusts_nfd(snapshot: Snapshot) -> bool:
    """Agents that are at work are not taken away while NFD has yet to label their nodes."""
    if not (snapshot.spec.use_nfd_labeling and snapshot.serves(kinds.NODE_FEATURE_RULE)):
        return False
    if not snapshot.agent_pod or selects_agents(snapshot):
        return True
    return all(GPU_LABEL.items() <= node.labels.items() for node in snapshot.gpu_nodes)


def _affinity(spec: PolicySpec) -> Json:
    affinity = spec.affinity.stored() if spec.affinity else {}
    anywhere = {"key": "kubernetes.io/os", "operator": "Exists"}  # An empty term would match no node.
    for term in required_node_terms(affinity):
        if "matchExpressions" in term:
            term["matchExpressions"] = [anywhere if _by_driver(e) else e for e in term["matchExpressions"]]
    return affinity


def _by_driver(expression: Json) -> bool:
    """Keeping off the nodes that have such a label does no harm when it goes."""
    needs_it = expression["operator"] not in ("NotIn", "DoesNotExist")
    return needs_it and bool(DRIVER_DEPENDENT_LABELS.fullmatch(expression["key"]))
