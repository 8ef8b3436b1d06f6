"""Evaluates Kubernetes label selectors."""

from collections.abc import Mapping
from typing import Any


def matches_requirement(requirement: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
    """Return whether labels meet one of the `matchExpressions` of a label selector or node selector."""
    value = labels.get(requirement["key"])
    values = requirement.get("values", [])
    operator: str = requirement["operator"]
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        actual = int(value or "")
        bound = int(values[0])
    except (ValueError, IndexError):
        return False
    return actual > bound if operator == "Gt" else actual < bound


def matches_selector(selector: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
    """Return whether labels match a label selector. An empty selector matches everything."""
    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(
        matches_requirement(requirement, labels) for requirement in selector.get("matchExpressions", ())
    )
