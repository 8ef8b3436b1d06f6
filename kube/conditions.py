"""The conditions in an object's status."""

from gpuyard.api.json_types import Json
from gpuyard.kube.client import timestamp


def conditions_by_type(item: Json) -> dict[str, Json]:
    return {condition["type"]: condition for condition in item.get("status", {}).get("conditions") or ()}


def is_condition_true(item: Json, name: str) -> bool:
    return conditions_by_type(item).get(name, {}).get("status") == "True"


def make_condition(item: Json, name: str, status: str, reason: str, message: str) -> Json:
    """For `item`, whose time of transition stays if the status does."""
    before = conditions_by_type(item).get(name, {})
    return {
        "type": name,
        "status": status,
        "reason": reason,
        "message": message,
        "observedGeneration": item.get("metadata", {}).get("generation", 1),
        "lastTransitionTime": before["lastTransitionTime"] if before.get("status") == status else timestamp(),
    }
