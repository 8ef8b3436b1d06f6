"""The agent's DaemonSet."""

from gpuyard.api.json_types import Json
from gpuyard.controller import consumers
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.components.agent_pod import NAME, pod_spec
from gpuyard.controller.clusterpolicy.components.agent_scheduling import scheduling_fields, stranded_consumers
from gpuyard.controller.clusterpolicy.components.driver_injection import additions
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.workloads.daemonsets import RESTARTED_AT, pod_counts
from gpuyard.kube import kinds

AGENT_LABELS = {"app.kubernetes.io/name": NAME}
NO_NODES = "NoNodes"

_POD_SECURITY = "pod-security.kubernetes.io/enforce"
_CHANGED = ConditionResult("False", "RollingOut", "the DaemonSet has just changed", transient=True)
_NAMED = 5


def plan(snapshot: Snapshot) -> Plan:
    stored = snapshot.agent_daemon_set
    annotations = stored["spec"]["template"]["metadata"].get("annotations", {}) if stored else {}
    more = additions(snapshot)
    template = {
        # `kubectl rollout restart` is not drift.
        "metadata": {
            "labels": AGENT_LABELS,
            "annotations": {k: v for k, v in annotations.items() if k == RESTARTED_AT} | more.annotations,
        },
        "spec": pod_spec(snapshot.spec, snapshot.installation, more) | scheduling_fields(snapshot),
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
    daemon_set = kinds.DAEMON_SET.manifest(NAME, snapshot.installation.namespace, spec, AGENT_LABELS)
    return Plan([*more.objects, daemon_set], _verdict(snapshot, stored), condition_after_write=_CHANGED)


def _verdict(snapshot: Snapshot, stored: Json | None) -> ConditionResult:
    if waiting := stranded_consumers(snapshot):
        message = "the new choice of nodes waits for the pods that it would leave with no agent"
        return ConditionResult("False", "ClaimsInUse", f"{message}: {consumers.join_names(waiting)}")
    if not stored or stored.get("status", {}).get("observedGeneration", 0) < stored["metadata"]["generation"]:
        return _CHANGED
    desired, ready, updated = pod_counts(stored).values()
    if not desired:
        selector = stored["spec"]["template"]["spec"].get("nodeSelector", {})
        wanted = ", ".join(f"{key}={value}" for key, value in selector.items())
        return ConditionResult("True", NO_NODES, f"no node is selected for the agent ({wanted})")
    pods = snapshot.placed_agents
    # Among hundreds of nodes one is always down, which says nothing about the policy.
    down = len({node.name for _, node in pods if not node.ready})
    lagging = {
        n.name: p.waiting_reason or "not ready" for p, n in pods if n.ready and not (p.ready or p.terminating)
    }
    message = f"{ready} of {desired} agents are ready, and {updated} are up to date"
    message += f"; nodes that are not ready: {down}" if down else ""
    if min(ready, updated) >= max(desired - down, 1) and not lagging:
        return ConditionResult("True", "AgentsReady", message)
    message += "".join(f"; {name}: {reason}" for name, reason in sorted(lagging.items())[:_NAMED])
    level, namespace = snapshot.namespace_labels.get(_POD_SECURITY), snapshot.installation.namespace
    if level not in (None, "privileged") and len(pods) < desired:
        message += f". The namespace {namespace} has {_POD_SECURITY}={level}, and the agent needs privileged"
        return ConditionResult("False", "PodSecurity", message)
    if set(lagging.values()) - {"not ready", "ContainerCreating"}:
        return ConditionResult("False", "AgentsFailing", message)
    return ConditionResult("False", "RollingOut", message, transient=True)


COMPONENT = Component("AgentReady", [kinds.RESOURCE_CLAIM_TEMPLATE, kinds.DAEMON_SET], plan, essential=True)
