"""Reads and builds the conditions in the status of an object of any kind."""

from collections.abc import Mapping
from typing import Any

from gpuyard.api.timestamps import timestamp
from gpuyard.kube.objects import Condition


def conditions_by_type(item: Mapping[str, Any]) -> dict[str, Condition]:
    return {condition["type"]: condition for condition in item.get("status", {}).get("conditions") or ()}


def is_condition_true(item: Mapping[str, Any], name: str) -> bool:
    return conditions_by_type(item).get(name, {}).get("status") == "True"


def make_condition(item: Mapping[str, Any], name: str, status: str, reason: str, message: str) -> Condition:
    """Return a condition for `item`. It keeps its `lastTransitionTime` if its status has not changed."""
    before = conditions_by_type(item).get(name, {})
    return {
        "type": name,
        "status": status,
        "reason": reason,
        "message": message,
        "observedGeneration": item.get("metadata", {}).get("generation", 1),
        "lastTransitionTime": before["lastTransitionTime"] if before.get("status") == status else timestamp(),
    }
