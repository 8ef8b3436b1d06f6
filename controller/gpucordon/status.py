"""A GPUCordon's status, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.api.gpucordon.crd import MAX_GPUS, MAX_PODS
from gpuyard.api.gpucordon.names import CORDONED, DRAINED
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.disruption.drainer import TERMINATING
from gpuyard.domain.cordon import Cordon
from gpuyard.domain.physicalgpu_status import without_unknowns
from gpuyard.domain.text import join_truncated
from gpuyard.kube.conditions import conditions_by_type, is_condition_true, make_condition

_NAMED = 5


@dataclass(frozen=True)
class DrainProgress:
    pods: Mapping[str, str]
    """Those that are left, each with its state."""
    doubt: str | None = None
    needs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By pod, the settings that its eviction lacks."""


def is_cordoned(slot: PhysicalGpuView) -> bool:
    """By its agent's word. Before that, an evicted pod's successor could be given the same GPU."""
    return is_condition_true(slot.item, ConditionType.CORDONED)


def is_drained(item: Json, slots: Sequence[PhysicalGpuView]) -> bool:
    """Whether the status says so, of this spec and of these GPUs."""
    status = item.get("status", {})
    current = status.get("observedGeneration") == item["metadata"]["generation"]
    return current and is_condition_true(item, DRAINED) and status.get("gpus") == _gpus(slots)


def status(item: Json, slots: Sequence[PhysicalGpuView], progress: DrainProgress) -> Json:
    verdicts = {CORDONED: _cordoned(slots)}
    if Cordon.of(item).drain:
        verdicts[DRAINED] = _drained(verdicts[CORDONED], progress)
    return {
        "observedGeneration": item["metadata"]["generation"],
        "conditions": [make_condition(item, name, *verdict) for name, verdict in verdicts.items()],
        "gpus": _gpus(slots),
        "pods": _pods(progress),
    }


def _pods(progress: DrainProgress) -> list[Json]:
    """Those that wait for a setting come first, so that the limit does not hide them."""
    names = sorted(progress.pods, key=lambda name: (not progress.needs.get(name), name))[:MAX_PODS]
    return [
        without_unknowns(
            {"name": name, "state": progress.pods[name], "needs": progress.needs.get(name) or None}
        )
        for name in names
    ]


def _gpus(slots: Sequence[PhysicalGpuView]) -> list[Json]:
    return [
        without_unknowns({"node": slot.node, "slot": gpu.address, "serial": gpu.serial, "uuid": gpu.uuid})
        for slot in sorted(slots, key=lambda slot: slot.name)[:MAX_GPUS]
        if (gpu := slot.gpu)
    ]


def _cordoned(slots: Sequence[PhysicalGpuView]) -> tuple[str, str, str]:
    if not slots:
        return "False", "NoMatch", "no node has such a GPU now; it is cordoned wherever it appears"
    if not (waiting := [slot for slot in slots if not is_cordoned(slot)]):
        return "True", "Cordoned", "no new pod gets these GPUs"
    said = conditions_by_type(waiting[0].item).get(ConditionType.CORDONED, {})
    if said.get("reason") == "ObservedOnly":
        return "False", "ObservedOnly", f"{waiting[0].node}: {said['message']}"
    return "False", "WaitingForAgent", f"the agent on {waiting[0].node} has not acted on it yet"


def _drained(cordoned: tuple[str, str, str], progress: DrainProgress) -> tuple[str, str, str]:
    if cordoned[1] == "NoMatch":
        return "True", "NoMatch", "no node has such a GPU now"
    if blocked := sorted(name for name, state in progress.pods.items() if state != TERMINATING):
        return "False", "Blocked", join_truncated([f"{n}: {progress.pods[n]}" for n in blocked], _NAMED, "; ")
    if progress.pods:
        return "False", "Evicting", f"pods that are still ending: {len(progress.pods)}"
    if cordoned[0] != "True":
        return cordoned
    return (
        ("Unknown", "AgentUnreachable", progress.doubt)
        if progress.doubt
        else ("True", "Drained", "no pod is left")
    )
