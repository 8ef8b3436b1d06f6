"""Which nodes the agent runs on."""

import re
from collections.abc import Mapping

from gpuyard.api.policy.spec import PolicySpec
from gpuyard.controller import kinds
from gpuyard.controller.components.nfd import GPU_LABEL
from gpuyard.controller.holders import Holder
from gpuyard.controller.snapshot import Snapshot
from gpuyard.kube.client import Json
from gpuyard.vendors.registry import dialects

_DRIVER_LABELS = re.compile(
    "|".join([r"kmm\.node\.kubernetes\.io/.+\.ready", *(d.stack.driver_labels for d in dialects().values())])
)


def placement(snapshot: Snapshot) -> Json:
    """The pod's fields."""
    spec, tolerated = snapshot.spec, [toleration.stored() for toleration in snapshot.spec.tolerations]
    return {
        "nodeSelector": _held_selector(snapshot) if stranded(snapshot) else _wanted_selector(snapshot),
        # Pods that a taint evicts cannot end without the agent.
        "tolerations": [*tolerated, {"operator": "Exists"} | ({"effect": "NoExecute"} if tolerated else {})],
        "affinity": _affinity(spec),
    }


def left_out(spec: PolicySpec) -> dict[str, str]:
    """The agent is most needed when a driver has failed, which is just when such a label goes."""
    reason = "the label depends on a loaded driver, so the agent is not selected by it"
    paths = [f"spec.nodeSelector[{key}]" for key in spec.node_selector if _DRIVER_LABELS.fullmatch(key)]
    affinity = spec.affinity.stored() if spec.affinity else {}
    keys = [e["key"] for term in _terms(affinity) for e in term.get("matchExpressions", []) if _by_driver(e)]
    paths += [f"spec.{spec.resource_registration}.affinity[{key}]" for key in keys]
    return dict.fromkeys(paths, reason)


def narrows(snapshot: Snapshot) -> bool:
    stored = _stored_selector(snapshot)
    return stored is not None and not _wanted_selector(snapshot).items() <= stored.items()


def stranded(snapshot: Snapshot) -> list[Holder]:
    """The pods whose nodes would lose their agent to the new selector."""
    stored, wanted = _stored_selector(snapshot) or {}, _wanted_selector(snapshot)
    return [
        holder
        for holder in snapshot.holders
        if (node := snapshot.nodes.get(holder.node))
        and stored.items() <= node.labels.items()
        and not wanted.items() <= node.labels.items()
        and narrows(snapshot)
    ]


def _wanted_selector(snapshot: Snapshot) -> dict[str, str]:
    own = {k: v for k, v in snapshot.spec.node_selector.items() if not _DRIVER_LABELS.fullmatch(k)}
    return {"kubernetes.io/os": "linux"} | own | (GPU_LABEL if _trusts_nfd(snapshot) else {})


def _held_selector(snapshot: Snapshot) -> dict[str, str]:
    """NFD's label goes with our rule, and every agent would go with it."""
    stored = _stored_selector(snapshot) or {}
    return {k: v for k, v in stored.items() if k not in GPU_LABEL or _trusts_nfd(snapshot)}


def _trusts_nfd(snapshot: Snapshot) -> bool:
    """Agents that are at work are not taken away while NFD has yet to label their nodes."""
    if not (snapshot.spec.use_nfd_labeling and snapshot.serves(kinds.FEATURE_RULE)):
        return False
    stored = _stored_selector(snapshot)
    if stored is None or GPU_LABEL.items() <= stored.items():
        return True
    return all(GPU_LABEL.items() <= node.labels.items() for node in snapshot.gpu_nodes)


def _stored_selector(snapshot: Snapshot) -> Mapping[str, str] | None:
    stored = snapshot.made.get(kinds.DAEMON_SET)
    return stored[0]["spec"]["template"]["spec"].get("nodeSelector", {}) if stored else None


def _affinity(spec: PolicySpec) -> Json:
    affinity = spec.affinity.stored() if spec.affinity else {}
    anywhere = {"key": "kubernetes.io/os", "operator": "Exists"}  # An empty term would match no node.
    for term in _terms(affinity):
        if "matchExpressions" in term:
            term["matchExpressions"] = [anywhere if _by_driver(e) else e for e in term["matchExpressions"]]
    return affinity


def _terms(affinity: Json) -> list[Json]:
    required = affinity.get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution", {})
    return list(required.get("nodeSelectorTerms", []))


def _by_driver(expression: Json) -> bool:
    """Keeping off the nodes that have such a label does no harm when it goes."""
    needs_it = expression["operator"] not in ("NotIn", "DoesNotExist")
    return needs_it and bool(_DRIVER_LABELS.fullmatch(expression["key"]))
