"""Builds the one patch that takes a Node from one maintenance state to the next.

The cordon and the note that gpuyard set it are written together, and removed together. So a crash can
neither leave a cordon behind nor lift somebody else's.
"""

from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import (
    MAINTENANCE_ANNOTATION,
    AgentMaintenanceMode,
    MaintenanceStep,
    maintenance_mode_label,
)
from gpuyard.domain.node_annotations import MaintenanceState, parse_maintenance_state, to_annotation
from gpuyard.kube.objects import Node, Taint

_AGENT_MODES = {
    MaintenanceStep.EVICTING: AgentMaintenanceMode.WITHHELD,
    MaintenanceStep.DRAINING: AgentMaintenanceMode.WITHHELD,
    MaintenanceStep.RELEASING: AgentMaintenanceMode.RELEASED,
    MaintenanceStep.ACTING: AgentMaintenanceMode.RELEASED,
}


def state_annotation(node: Node) -> str | None:
    return node["metadata"].get("annotations", {}).get(MAINTENANCE_ANNOTATION)


def state_of(node: Node) -> MaintenanceState:
    return parse_maintenance_state(state_annotation(node))


def transition_patch(node: Node, state: MaintenanceState, taint: str | None, *, cordons: bool) -> Json | None:
    """Return None if the node is in `state` already. `taint` is a key that the work wants on the node."""
    old_state = state_of(node)
    old_taints = node.get("spec", {}).get("taints") or []
    was_cordoned = node.get("spec", {}).get("unschedulable", False)
    previous = old_state.current
    taints = list(old_taints)
    is_cordoned = was_cordoned
    labels: dict[str, str | None] = {maintenance_mode_label(previous.vendor): None} if previous else {}

    if state.current:
        active = state.current
        if cordons and not was_cordoned:
            active = active.model_copy(update={"cordoned": True})
            is_cordoned = True
        # The state has room for one taint only, and a taint that it does not name would never be removed.
        if taint and active.taint in (None, taint) and not any(_has_key(other, taint) for other in taints):
            active = active.model_copy(update={"taint": taint})
            taints.append({"key": taint, "effect": "NoSchedule"})
        labels[maintenance_mode_label(active.vendor)] = _AGENT_MODES.get(active.step) if cordons else None
        state = state.model_copy(update={"current": active})
    elif previous:
        is_cordoned = was_cordoned and not previous.cordoned
        taints = [other for other in taints if not _has_key(other, previous.taint)]

    old_labels = node["metadata"].get("labels", {})
    has_labels = all(old_labels.get(key) == value for key, value in labels.items())
    if state == old_state and is_cordoned == was_cordoned and taints == old_taints and has_labels:
        return None
    return {
        "metadata": {
            "resourceVersion": node["metadata"]["resourceVersion"],
            "annotations": {
                MAINTENANCE_ANNOTATION: to_annotation(state) if state.current or state.done else None
            },
            "labels": labels,
        },
        "spec": {"unschedulable": is_cordoned or None, "taints": taints or None},
    }


def _has_key(taint: Taint, key: str | None) -> bool:
    return taint["key"] == key and taint["effect"] == "NoSchedule"
