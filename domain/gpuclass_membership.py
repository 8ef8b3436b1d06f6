"""Works out which GPUs are in which GPUClasses. The agents and the controller must agree on this."""

import base64
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from gpuyard.api.names import INTEGRATED
from gpuyard.domain.label_selector import matches_selector


@dataclass(frozen=True)
class GpuClass:
    """The name and the spec of a GPUClass. It is no pydantic model, because the agent reads it too."""

    name: str
    spec: Mapping[str, Any]

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        return cls(body["metadata"]["name"], body.get("spec", {}))

    def selects(self, labels: Mapping[str, str]) -> bool:
        """Return whether a PhysicalGPU with these labels is in the class."""
        selector = self.spec.get("selector", {})
        if any(selector.values()):
            return matches_selector(selector, labels)
        # An empty selector asks for any GPU, and nobody who asks for that means an integrated one.
        return labels.get(INTEGRATED) != "true"

    def permits(self, filter_: str, name: str) -> bool:
        """Return whether the spec's filter allows a name. An empty `allow` allows all, and `deny` wins."""
        lists = self.spec.get(filter_, {})
        return name in (lists.get("allow") or [name]) and name not in lists.get("deny", ())


def classes_selecting(classes: Sequence[GpuClass], labels: Mapping[str, str]) -> frozenset[str]:
    """Return the names of the classes that a PhysicalGPU with these labels is in."""
    return frozenset(gpu_class.name for gpu_class in classes if gpu_class.selects(labels))


def membership_token(names: Collection[str]) -> str:
    """Return a short digest of a set of class names, which the agent publishes as a device attribute.

    A DeviceClass's selector has room to list the digests that occur in a cluster, but not all the GPUs.
    """
    digest = hashlib.sha256(",".join(sorted(names)).encode()).digest()
    return base64.urlsafe_b64encode(digest[:6]).decode() if names else ""
