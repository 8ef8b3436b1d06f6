"""The one patch that takes a Node from one record to the next.

A cordon and the note that it is ours are written together, and removed together.
"""

from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import (
    MAINTENANCE_ANNOTATION,
    AgentMaintenanceMode,
    MaintenanceStep,
    maintenance_mode_label,
)
from gpuyard.domain import node_annotations as records
from gpuyard.domain.node_annotations import MaintenanceState

_RESTRAINTS = {
    **dict.fromkeys((MaintenanceStep.EVICTING, MaintenanceStep.DRAINING), AgentMaintenanceMode.WITHHELD),
    **dict.fromkeys((MaintenanceStep.RELEASING, MaintenanceStep.ACTING), AgentMaintenanceMode.RELEASED),
}


def state_of(body: Json) -> MaintenanceState:
    return records.parse_maintenance_state(
        body["metadata"].get("annotations", {}).get(MAINTENANCE_ANNOTATION)
    )


def transition_patch(
    body: Json, after: MaintenanceState, taint: str | None, *, cordons: bool = True
) -> Json | None:
    """None if the node is as it should be. `taint` is the key that the work wants beside the cordon."""
    before, spec = state_of(body).current, body.get("spec", {})
    taints, cordoned = spec.get("taints") or [], spec.get("unschedulable", False)
    labels: dict[str, str | None] = {maintenance_mode_label(before.vendor): None} if before else {}
    if current := after.current:
        lacking = taint and all((own["key"], own["effect"]) != (taint, "NoSchedule") for own in taints)
        ours = {
            "cordoned": current.cordoned or (cordons and not cordoned),
            "taint": current.taint or (taint if lacking else None),
        }
        after = after.model_copy(update={"current": current.model_copy(update=ours)})
        labels[maintenance_mode_label(current.vendor)] = _RESTRAINTS.get(current.step) if cordons else None
        adding = [{"key": taint, "effect": "NoSchedule"}] if lacking and ours["taint"] == taint else []
        wanted = cordons or cordoned, [*taints, *adding]
    else:
        lifted = (before.taint, "NoSchedule") if before else None
        wanted = (
            cordoned and not (before and before.cordoned),
            [t for t in taints if (t["key"], t["effect"]) != lifted],
        )
    same_labels = all(body["metadata"].get("labels", {}).get(key) == value for key, value in labels.items())
    if after == state_of(body) and wanted == (cordoned, taints) and same_labels:
        return None
    metadata = {
        "resourceVersion": body["metadata"]["resourceVersion"],
        "annotations": {
            MAINTENANCE_ANNOTATION: records.to_annotation(after) if after.current or after.done else None
        },
        "labels": labels,
    }
    return {"metadata": metadata, "spec": {"unschedulable": wanted[0] or None, "taints": wanted[1] or None}}
