"""The agent's DaemonSet."""

from gpuyard.controller import holders
from gpuyard.controller.components.agent_pod import NAME, pod_spec
from gpuyard.controller.components.driver_access import additions
from gpuyard.controller.components.placement import placement, stranded
from gpuyard.controller.plan import Component, Plan, Verdict
from gpuyard.controller.snapshot import Snapshot
from gpuyard.kube import kinds
from gpuyard.kube.client import Json

AGENT_LABELS = {"app.kubernetes.io/name": NAME}
NO_NODES = "NoNodes"

RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"
_POD_SECURITY = "pod-security.kubernetes.io/enforce"
_CHANGED = Verdict("False", "RollingOut", "the DaemonSet has just changed", expected=True)
_NAMED = 5


def plan(snapshot: Snapshot) -> Plan:
    stored = snapshot.daemon_set
    annotations = stored["spec"]["template"]["metadata"].get("annotations", {}) if stored else {}
    more = additions(snapshot)
    template = {
        # `kubectl rollout restart` is not drift.
        "metadata": {
            "labels": AGENT_LABELS,
            "annotations": {k: v for k, v in annotations.items() if k == RESTARTED_AT} | more.annotations,
        },
        "spec": pod_spec(snapshot.spec, snapshot.installation, more) | placement(snapshot),
    }
    spec = {
        "selector": {"matchLabels": AGENT_LABELS},
        # The new agent serves before the old one stops, so no claim waits for an update.
        "updateStrategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxSurge": "10%", "maxUnavailable": 0},
        },
        "template": template,
    }
    daemon_set = kinds.DAEMON_SET.new(NAME, snapshot.installation.namespace, spec, AGENT_LABELS)
    return Plan([*more.objects, daemon_set], _verdict(snapshot, stored), once_written=_CHANGED)


def counts(daemon_set: Json | None) -> dict[str, int]:
    status = (daemon_set or {}).get("status", {})
    keys = {"desired": "desiredNumberScheduled", "ready": "numberReady", "updated": "updatedNumberScheduled"}
    return {name: status.get(key, 0) for name, key in keys.items()}


def _verdict(snapshot: Snapshot, stored: Json | None) -> Verdict:
    if waiting := stranded(snapshot):
        message = "the new choice of nodes waits for the pods that it would leave with no agent"
        return Verdict("False", "ClaimsInUse", f"{message}: {holders.named(waiting)}")
    if not stored or stored.get("status", {}).get("observedGeneration", 0) < stored["metadata"]["generation"]:
        return _CHANGED
    desired, ready, updated = counts(stored).values()
    if not desired:
        selector = stored["spec"]["template"]["spec"].get("nodeSelector", {})
        wanted = ", ".join(f"{key}={value}" for key, value in selector.items())
        return Verdict("True", NO_NODES, f"no node is selected for the agent ({wanted})")
    pods = snapshot.placed_agents
    # Among hundreds of nodes one is always down, which says nothing about the policy.
    down = len({node.name for _, node in pods if not node.ready})
    lagging = {n.name: p.waiting or "not ready" for p, n in pods if n.ready and not (p.ready or p.ending)}
    message = f"{ready} of {desired} agents are ready, and {updated} are up to date"
    message += f"; nodes that are not ready: {down}" if down else ""
    if min(ready, updated) >= max(desired - down, 1) and not lagging:
        return Verdict("True", "AgentsReady", message)
    message += "".join(f"; {name}: {reason}" for name, reason in sorted(lagging.items())[:_NAMED])
    level, namespace = snapshot.namespace_labels.get(_POD_SECURITY), snapshot.installation.namespace
    if level not in (None, "privileged") and len(pods) < desired:
        message += f". The namespace {namespace} has {_POD_SECURITY}={level}, and the agent needs privileged"
        return Verdict("False", "PodSecurity", message)
    if set(lagging.values()) - {"not ready", "ContainerCreating"}:
        return Verdict("False", "AgentsFailing", message)
    return Verdict("False", "RollingOut", message, expected=True)


COMPONENT = Component("AgentReady", [kinds.CLAIM_TEMPLATE, kinds.DAEMON_SET], plan, essential=True)
