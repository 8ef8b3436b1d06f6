import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from gpuyard.api.names import DOMAIN
from gpuyard.domain.gpu import Gpu

T = TypeVar("T")

Labels = Mapping[str, str | int | bool | None]
"""None is left out."""


def common_labels(gpus: Sequence[Gpu]) -> Labels:
    if not gpus:
        return {}
    labels: dict[str, str | int | None] = {f"{DOMAIN}/gpu.present": True, f"{DOMAIN}/gpu.count": len(gpus)}
    for vendor in sorted({gpu.vendor for gpu in gpus}):
        own = [gpu for gpu in gpus if gpu.vendor == vendor]
        labels[f"{DOMAIN}/{vendor}.count"] = len(own)
        labels[f"{DOMAIN}/{vendor}.model"] = common_value(gpu.product_name for gpu in own)
    return labels


def common_value(values: Iterable[T | None]) -> T | None:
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
