"""Which GPUs are in which GPUClasses. The agents and the controller work that out alike."""

import base64
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from gpuyard.api.names import INTEGRATED
from gpuyard.domain.label_selector import matches_selector


@dataclass(frozen=True)
class GpuClass:
    name: str
    spec: Mapping[str, Any]

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        return cls(body["metadata"]["name"], body.get("spec", {}))

    def selects(self, labels: Mapping[str, str]) -> bool:
        selector = self.spec.get("selector", {})
        # An empty selector asks for any GPU, and nobody who asks for that means an integrated one.
        return (
            matches_selector(selector, labels) if any(selector.values()) else labels.get(INTEGRATED) != "true"
        )

    def permits(self, filter_: str, name: str) -> bool:
        """An empty `allow` is everything, and `deny` wins."""
        lists = self.spec.get(filter_, {})
        return name in (lists.get("allow") or [name]) and name not in lists.get("deny", ())


def classes_selecting(classes: Sequence[GpuClass], labels: Mapping[str, str]) -> frozenset[str]:
    return frozenset(own.name for own in classes if own.selects(labels))


def membership_token(names: Collection[str]) -> str:
    """For a set of classes. A selector can list the sets that occur, where it could not list the GPUs."""
    digest = hashlib.sha256(",".join(sorted(names)).encode()).digest()
    return base64.urlsafe_b64encode(digest[:6]).decode() if names else ""
