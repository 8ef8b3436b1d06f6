"""A policy's status, as data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from gpuyard.api.clusterpolicy.status import MAX_ITEMS, MAX_MESSAGE, PolicyStatus
from gpuyard.api.crds import definitions
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.api.schema import field_paths
from gpuyard.controller.clusterpolicy import usable_gpus
from gpuyard.controller.clusterpolicy.components import agent, agent_scheduling, kmm
from gpuyard.controller.clusterpolicy.ignored_fields import ignored_fields
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.workloads.daemonsets import pod_counts
from gpuyard.kube.conditions import conditions_by_type, make_condition

READY = "Ready"
CRD_CURRENT = "CRDCurrent"
CRD_FIX = "run `gpuyard crds --apply` with this release, or apply its chart's crds folder"

_MAX_CONDITION = 32768


def status(policy: Json, verdicts: Mapping[str, ConditionResult], snapshot: Snapshot | None = None) -> Json:
    """Without a snapshot, the policy is not in force and has only conditions."""
    errors = dict.fromkeys(verdict.message[:MAX_MESSAGE] for verdict in verdicts.values() if verdict.is_error)
    fields = {
        "observedGeneration": policy["metadata"]["generation"],
        "conditions": [
            make_condition(policy, name, v.status, v.reason, v.message[:_MAX_CONDITION])
            for name, v in verdicts.items()
        ],
        "errors": list(errors),
    }
    return PolicyStatus.model_validate(fields | (_in_force(snapshot) if snapshot else {})).stored()


def stored_conditions(policy: Json) -> dict[str, ConditionResult]:
    """For what is not known yet, so that a restart changes no condition."""
    errors = policy.get("status", {}).get("errors", ())
    return {
        name: ConditionResult(
            own["status"], own["reason"], own["message"], own["message"][:MAX_MESSAGE] not in errors
        )
        for name, own in conditions_by_type(policy).items()
    }


def readiness(
    snapshot: Snapshot,
    verdicts: Mapping[str, ConditionResult],
    essential: set[str],
    earlier: ConditionResult | None = None,
) -> ConditionResult:
    """Ready means that pods can get GPUs. The rest is named, but has conditions of its own."""
    failing = {name: verdict for name, verdict in verdicts.items() if verdict.status != "True"}
    if blocking := [verdict for name, verdict in failing.items() if name in essential]:
        return max(blocking, key=lambda verdict: verdict.is_error)
    notes = [verdict.message for verdict in verdicts.values() if verdict.reason == agent.NO_NODES]
    notes += [snapshot.count_caveat] if snapshot.count_caveat else []
    notes += [f"see {', '.join(failing)}"] if failing else []
    if snapshot.physical_gpus is None and earlier and earlier.reason == usable_gpus.NO_USABLE_GPUS:
        return earlier  # A controller that has just started does not know better yet.
    if unusable := usable_gpus.verdict(snapshot):
        return replace(unusable, message="; ".join((unusable.message, *notes)))
    return ConditionResult("True", "Ready", "; ".join((f"GPUs on offer: {snapshot.gpu_count}", *notes)))


def crd_condition(snapshot: Snapshot) -> ConditionResult:
    for name, fields in _known_fields().items():
        if not (installed := snapshot.crds.get(name)):
            return ConditionResult("False", "CRDMissing", f"the CRD {name} is not installed; {CRD_FIX}")
        if missing := sorted(fields - installed.fields, key=lambda path: (len(path), path)):
            message = (
                f"the installed CRD {name} is older than the controller, and lacks {missing[0]}; {CRD_FIX}"
            )
            return ConditionResult("False", "CRDOutdated", message)
    return ConditionResult("True", "Current", "the installed CRDs have every field that the controller knows")


@cache
def _known_fields() -> dict[str, frozenset[str]]:
    return {name: field_paths(crd) for name, crd in definitions().items()}


def _in_force(snapshot: Snapshot) -> Json:
    ignored = ignored_fields(snapshot.spec, snapshot.modes) | agent_scheduling.ignored_selectors(
        snapshot.spec
    )
    return {
        "namespace": snapshot.installation.namespace,
        "image": snapshot.spec.validation.image or snapshot.installation.image,
        "agents": pod_counts(snapshot.agent_daemon_set),
        "draStatus": _agents_in(Mode.DRA, snapshot),
        "devicePluginStatus": _agents_in(Mode.DP, snapshot),
        "kmmStatus": kmm.status(snapshot),
        "gpus": snapshot.gpu_count,
        "ignoredFields": [{"field": path, "reason": reason} for path, reason in ignored.items()][:MAX_ITEMS],
    }


def _agents_in(mode: Mode, snapshot: Snapshot) -> str:
    nodes = {name for name, node in snapshot.nodes.items() if snapshot.mode_of(node) is mode}
    pods = [pod for pod in snapshot.agents if pod.node in nodes and not pod.terminating]
    ready, existing = {pod.node for pod in pods if pod.ready}, {pod.node for pod in pods}
    return f"{len(ready)}/{len(existing)}" if mode in snapshot.modes else "N/A"
