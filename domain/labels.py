"""Computes the node labels that every vendor shares, and makes label values valid."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from gpuyard.api.names import DOMAIN
from gpuyard.domain.gpu import Gpu

T = TypeVar("T")

Labels = Mapping[str, str | int | bool | None]
"""Label values before they are encoded. A label whose value is None is left out."""


def common_labels(gpus: Sequence[Gpu]) -> Labels:
    """Return the labels under `gpuyard.dev/` for a node with these GPUs."""
    if not gpus:
        return {}
    labels: dict[str, str | int | None] = {f"{DOMAIN}/gpu.present": True, f"{DOMAIN}/gpu.count": len(gpus)}
    for vendor in sorted({gpu.vendor for gpu in gpus}):
        of_vendor = [gpu for gpu in gpus if gpu.vendor == vendor]
        labels[f"{DOMAIN}/{vendor}.count"] = len(of_vendor)
        labels[f"{DOMAIN}/{vendor}.model"] = common_value(gpu.product_name for gpu in of_vendor)
    return labels


def common_value(values: Iterable[T | None]) -> T | None:
    """Return the value that all the known values share, or None. A label has no room for two values."""
    known = {value for value in values if value is not None}
    return known.pop() if len(known) == 1 else None


def encode(labels: Labels) -> dict[str, str]:
    """Return the labels as strings that the API server accepts."""
    return {
        name: label_value(str(value).lower() if isinstance(value, bool) else str(value))
        for name, value in sorted(labels.items())
        if value is not None
    }


def label_value(text: str) -> str:
    """Return the text as a valid label value, with other characters replaced and cut to 63 characters."""
    return re.sub(r"[^A-Za-z0-9_.-]", "-", text).strip("-_.")[:63].rstrip("-_.")
