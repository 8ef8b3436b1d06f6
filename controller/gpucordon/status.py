"""Computes a GPUCordon's status from its GPUs and from how far its drain is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuyard.api.gpucordon.crd import MAX_GPUS, MAX_PODS
from gpuyard.api.gpucordon.names import CORDONED, DRAINED
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.disruption.drainer import DrainOptions, Eviction
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.domain.cordon import Cordon
from gpuyard.domain.physicalgpu_status import without_unknowns
from gpuyard.domain.text import join_truncated
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.objects import GenericObject

_MAX_NAMED = 5
_TERMINATING = "ending"
"""The `state` of a pod in `status.pods` that is terminating."""


@dataclass
class DrainProgress:
    options: DrainOptions
    evictions: list[Eviction] = field(default_factory=list)
    """One for each pod that is left."""
    doubt: str | None = None
    """Why there may be more pods."""
    disrupted_nodes: set[str] = field(default_factory=set)
    """The nodes on which pods are terminating."""


def is_cordoned(view: PhysicalGpuView) -> bool:
    """Return whether the agent has confirmed it. Until then, an evicted pod's successor could get the GPU."""
    return is_condition_true(view.item, ConditionType.CORDONED)


def is_reported_drained(item: GenericObject, gpus: Sequence[PhysicalGpuView]) -> bool:
    """Return whether the stored status says `Drained`, for the present spec and for these GPUs."""
    status = item.get("status", {})
    is_current = status.get("observedGeneration") == item["metadata"]["generation"]
    return is_current and is_condition_true(item, DRAINED) and status.get("gpus") == _listed_gpus(gpus)


def cordon_status(item: GenericObject, gpus: Sequence[PhysicalGpuView], progress: DrainProgress) -> Json:
    conditions = [_cordoned(gpus).to_condition(item, CORDONED)]
    if Cordon.from_object(item).drain:
        conditions.append(_drained(gpus, progress).to_condition(item, DRAINED))
    return {
        "observedGeneration": item["metadata"]["generation"],
        "conditions": conditions,
        "gpus": _listed_gpus(gpus),
        "pods": _listed_pods(progress),
    }


def _listed_pods(progress: DrainProgress) -> list[Json]:
    pods = [
        without_unknowns(
            {
                "name": consumer.name,
                "state": blocker or _TERMINATING,
                "needs": progress.options.missing_settings(consumer) or None,
            }
        )
        for consumer, blocker in progress.evictions
    ]
    # The pods that wait for a setting come first, so that the limit does not hide them.
    return sorted(pods, key=lambda pod: ("needs" not in pod, pod["name"]))[:MAX_PODS]


def _listed_gpus(gpus: Sequence[PhysicalGpuView]) -> list[Json]:
    return [
        without_unknowns(
            {"node": view.node, "slot": view.gpu.address, "serial": view.gpu.serial, "uuid": view.gpu.uuid}
        )
        for view in sorted(gpus, key=lambda view: view.name)[:MAX_GPUS]
        if view.gpu
    ]


def _cordoned(gpus: Sequence[PhysicalGpuView]) -> ConditionResult:
    if not gpus:
        return ConditionResult(
            "False", "NoMatch", "no node has such a GPU now; it is cordoned wherever it appears"
        )
    unconfirmed = next((view for view in gpus if not is_cordoned(view)), None)
    if not unconfirmed:
        return ConditionResult("True", "Cordoned", "no new pod gets these GPUs")
    reported = conditions_by_type(unconfirmed.item).get(ConditionType.CORDONED, {})
    if reported.get("reason") == "ObservedOnly":
        return ConditionResult("False", "ObservedOnly", f"{unconfirmed.node}: {reported['message']}")
    return ConditionResult(
        "False", "WaitingForAgent", f"the agent on {unconfirmed.node} has not acted on the cordon yet"
    )


def _drained(gpus: Sequence[PhysicalGpuView], progress: DrainProgress) -> ConditionResult:
    if not gpus:
        return ConditionResult("True", "NoMatch", "no node has such a GPU now")
    blockers = sorted(f"{consumer.name}: {blocker}" for consumer, blocker in progress.evictions if blocker)
    if blockers:
        return ConditionResult("False", "Blocked", join_truncated(blockers, _MAX_NAMED, "; "))
    if progress.evictions:
        return ConditionResult(
            "False", "Evicting", f"pods that are still terminating: {len(progress.evictions)}"
        )
    if not all(map(is_cordoned, gpus)):
        return _cordoned(gpus)
    if progress.doubt:
        return ConditionResult("Unknown", "AgentUnreachable", progress.doubt)
    return ConditionResult("True", "Drained", "no pod is left")
