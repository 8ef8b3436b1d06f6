"""Computes a ClusterPolicy's status."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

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
from gpuyard.kube.objects import GenericObject

READY = "Ready"
CRD_CURRENT = "CRDCurrent"
CRD_FIX = "run `gpuyard crds --apply` with this release, or apply its chart's crds folder"

_MAX_CONDITION_MESSAGE = 32768


def status(
    policy: GenericObject, results: Mapping[str, ConditionResult], snapshot: Snapshot | None = None
) -> Json:
    """Return the whole status. Without a snapshot, the policy is not in force and has only conditions."""
    errors = [result.message[:MAX_MESSAGE] for result in results.values() if result.is_error]
    fields: Json = {
        "observedGeneration": policy["metadata"]["generation"],
        "conditions": [
            make_condition(
                policy, name, result.status, result.reason, result.message[:_MAX_CONDITION_MESSAGE]
            )
            for name, result in results.items()
        ],
        "errors": list(dict.fromkeys(errors)),
    }
    if snapshot:
        fields |= _fields_of_active_policy(snapshot)
    return PolicyStatus.model_validate(fields).stored()


def stored_conditions(policy: GenericObject) -> dict[str, ConditionResult]:
    """Return the conditions as last written. They stand in for what a restarted controller does not know."""
    errors = policy.get("status", {}).get("errors", ())
    stored: Mapping[str, Mapping[str, Any]] = conditions_by_type(policy)
    return {
        name: ConditionResult(
            condition["status"],
            condition["reason"],
            condition["message"],
            transient=condition["message"][:MAX_MESSAGE] not in errors,
        )
        for name, condition in stored.items()
    }


def readiness(
    snapshot: Snapshot,
    results: Mapping[str, ConditionResult],
    essential: set[str],
    earlier: ConditionResult | None = None,
) -> ConditionResult:
    """Return the condition `Ready`, which means that pods can get GPUs.

    It takes over any `essential` condition that is not true, and only mentions the others.
    """
    not_true = {name: result for name, result in results.items() if result.status != "True"}
    blocking = [result for name, result in not_true.items() if name in essential]
    if blocking:
        return max(blocking, key=lambda result: result.is_error)
    if snapshot.physical_gpus is None and earlier and earlier.reason == usable_gpus.NO_USABLE_GPUS:
        return earlier  # A controller that has just started does not know better yet.
    notes = [result.message for result in results.values() if result.reason == agent.NO_NODES]
    if snapshot.count_caveat:
        notes.append(snapshot.count_caveat)
    if len(not_true) == 1:
        notes.append(f"the condition {', '.join(not_true)} is not true, and its own message says why")
    elif not_true:
        notes.append(f"the conditions {', '.join(not_true)} are not true, and their own messages say why")
    gpus = "1 GPU" if snapshot.gpu_count == 1 else f"{snapshot.gpu_count} GPUs"
    ready = usable_gpus.check(snapshot) or ConditionResult("True", "Ready", f"the nodes advertise {gpus}")
    return replace(ready, message="; ".join((ready.message, *notes)))


def crd_condition(snapshot: Snapshot) -> ConditionResult:
    """Return whether the installed CRDs are as new as this controller."""
    for name, fields in _known_fields().items():
        installed = snapshot.crds.get(name)
        if not installed:
            return ConditionResult("False", "CRDMissing", f"the CRD {name} is not installed; {CRD_FIX}")
        missing = sorted(fields - installed.fields, key=lambda path: (len(path), path))
        if missing:
            message = f"the installed CRD {name} is older than the controller, and lacks {missing[0]}"
            return ConditionResult("False", "CRDOutdated", f"{message}; {CRD_FIX}")
    return ConditionResult("True", "Current", "the installed CRDs have every field that the controller knows")


@cache
def _known_fields() -> dict[str, frozenset[str]]:
    return {name: field_paths(crd) for name, crd in definitions().items()}


def _fields_of_active_policy(snapshot: Snapshot) -> Json:
    spec = snapshot.spec
    ignored = ignored_fields(spec, snapshot.modes) | agent_scheduling.ignored_selectors(spec)
    return {
        "namespace": snapshot.installation.namespace,
        "image": spec.validation.image or snapshot.installation.image,
        "agents": pod_counts(snapshot.agent_daemon_set),
        "draStatus": _agents_in_mode(Mode.DRA, snapshot),
        "devicePluginStatus": _agents_in_mode(Mode.DP, snapshot),
        "kmmStatus": kmm.status(snapshot),
        "gpus": snapshot.gpu_count,
        "ignoredFields": [{"field": path, "reason": reason} for path, reason in ignored.items()][:MAX_ITEMS],
    }


def _agents_in_mode(mode: Mode, snapshot: Snapshot) -> str:
    """Return how many of the nodes in that mode have a ready agent, and how many have any, as `3/4`."""
    if mode not in snapshot.modes:
        return "N/A"
    nodes = {name for name, node in snapshot.nodes.items() if snapshot.mode_of(node) is mode}
    pods = [pod for pod in snapshot.agents if pod.node in nodes and not pod.terminating]
    with_ready_agent = {pod.node for pod in pods if pod.ready}
    with_agent = {pod.node for pod in pods}
    return f"{len(with_ready_agent)}/{len(with_agent)}"
