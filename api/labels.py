"""Node labels that every vendor shares, and values that the API server will accept."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from gpuyard.api.attributes import DOMAIN
from gpuyard.api.gpu import Gpu

T = TypeVar("T")

MANAGED_BY = {"app.kubernetes.io/managed-by": "gpuyard"}
"""On every object that the agent or the controller makes."""

Labels = Mapping[str, str | int | bool | None]
"""None is left out."""


def common_labels(gpus: Sequence[Gpu]) -> Labels:
    if not gpus:
        return {}
    labels: dict[str, str | int | None] = {f"{DOMAIN}/gpu.present": True, f"{DOMAIN}/gpu.count": len(gpus)}
    for vendor in sorted({gpu.vendor for gpu in gpus}):
        own = [gpu for gpu in gpus if gpu.vendor == vendor]
        labels[f"{DOMAIN}/{vendor}.count"] = len(own)
        labels[f"{DOMAIN}/{vendor}.model"] = agreed(gpu.product_name for gpu in own)
    return labels


def agreed(values: Iterable[T | None]) -> T | None:
    """The one value that all GPUs which have it share. A label has no room for two."""
    known = {value for value in values if value is not None}
    return known.pop() if len(known) == 1 else None


def encode(labels: Labels) -> dict[str, str]:
    return {
        name: label_value(str(value).lower() if isinstance(value, bool) else str(value))
        for name, value in sorted(labels.items())
        if value is not None
    }


def label_value(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "-", text).strip("-_.")[:63].rstrip("-_.")


def meets(requirement: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
    """One of the `matchExpressions` of a label selector or a node selector."""
    value, values = labels.get(requirement["key"]), requirement.get("values", [])
    operator: str = requirement["operator"]
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        actual, bound = int(value or ""), int(values[0])
    except (ValueError, IndexError):
        return False
    return actual > bound if operator == "Gt" else actual < bound


def selects(selector: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
    """An empty one selects everything."""
    named = selector.get("matchLabels", {}).items() <= labels.items()
    return named and all(meets(requirement, labels) for requirement in selector.get("matchExpressions", ()))
