"""The component that runs the agent's DaemonSet."""

from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.components.agent_pod import pod_spec
from gpuyard.controller.clusterpolicy.components.agent_scheduling import scheduling_fields, stranded_consumers
from gpuyard.controller.clusterpolicy.components.driver_injection import additions
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import AGENT_NAME
from gpuyard.controller.consumers import join_names
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.workloads.daemonsets import pod_counts, restart_annotation
from gpuyard.kube import kinds
from gpuyard.kube.objects import DaemonSet

AGENT_LABELS = {"app.kubernetes.io/name": AGENT_NAME}
NO_NODES = "NoNodes"

_POD_SECURITY = "pod-security.kubernetes.io/enforce"
_JUST_CHANGED = ConditionResult(
    "False", "RollingOut", "the agent's DaemonSet has just changed", transient=True
)
_MAX_NAMED_NODES = 5


def plan(snapshot: Snapshot) -> Plan:
    injection = additions(snapshot)
    annotations = restart_annotation(snapshot.agent_daemon_set) | injection.annotations
    pod = pod_spec(snapshot.spec, snapshot.installation, injection, snapshot.operators)
    spec = {
        "selector": {"matchLabels": AGENT_LABELS},
        # The new agent serves before the old one stops, so no claim waits for an update.
        "updateStrategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxSurge": "10%", "maxUnavailable": 0},
        },
        "template": {
            "metadata": {"labels": AGENT_LABELS, "annotations": annotations},
            "spec": pod | scheduling_fields(snapshot),
        },
    }
    daemon_set = kinds.DAEMON_SET.manifest(AGENT_NAME, snapshot.installation.namespace, spec, AGENT_LABELS)
    return Plan([*injection.objects, daemon_set], _condition(snapshot), condition_after_write=_JUST_CHANGED)


def _condition(snapshot: Snapshot) -> ConditionResult:
    stranded = stranded_consumers(snapshot)
    if stranded:
        message = (
            "the new choice of nodes is not applied yet, because it would leave these pods with no agent"
        )
        return ConditionResult("False", "ClaimsInUse", f"{message}: {join_names(stranded)}")
    stored = snapshot.agent_daemon_set
    if not stored or stored.get("status", {}).get("observedGeneration", 0) < stored["metadata"]["generation"]:
        return _JUST_CHANGED
    if not pod_counts(stored)["desired"]:
        selector = stored["spec"]["template"]["spec"].get("nodeSelector", {})
        labels = ", ".join(f"{key}={value}" for key, value in selector.items())
        return ConditionResult("True", NO_NODES, f"no node is selected for the agent ({labels})")
    return _rollout_condition(snapshot, stored)


def _rollout_condition(snapshot: Snapshot, daemon_set: DaemonSet) -> ConditionResult:
    desired, ready, updated = pod_counts(daemon_set).values()
    pods = snapshot.placed_agents
    # Among hundreds of nodes one is always down, which says nothing about the policy.
    nodes_down = len({node.name for _, node in pods if not node.ready})
    waiting_reasons = {
        node.name: pod.waiting_reason
        for pod, node in pods
        if node.ready and not (pod.ready or pod.terminating)
    }
    message = f"{ready} of {desired} agents are ready, and {updated} are up to date"
    if nodes_down:
        message += f"; {nodes_down} of their nodes {'is' if nodes_down == 1 else 'are'} not ready"
    if min(ready, updated) >= max(desired - nodes_down, 1) and not waiting_reasons:
        return ConditionResult("True", "AgentsReady", message)
    for name in sorted(waiting_reasons)[:_MAX_NAMED_NODES]:
        message += f"; {name}: {waiting_reasons[name] or 'not ready'}"
    level = snapshot.namespace_labels.get(_POD_SECURITY)
    if level not in (None, "privileged") and len(pods) < desired:
        namespace = snapshot.installation.namespace
        message += f". The namespace {namespace} has {_POD_SECURITY}={level}, but the agent needs privileged"
        return ConditionResult("False", "PodSecurity", message)
    if set(waiting_reasons.values()) - {None, "ContainerCreating"}:
        return ConditionResult("False", "AgentsFailing", message)
    return ConditionResult("False", "RollingOut", message, transient=True)


COMPONENT = Component("AgentReady", [kinds.RESOURCE_CLAIM_TEMPLATE, kinds.DAEMON_SET], plan, essential=True)
