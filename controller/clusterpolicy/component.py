"""Defines a component: one feature of the policy, as a pure function from a snapshot to objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import KubeObject


@dataclass(frozen=True)
class Plan:
    """The objects that a component wants. Any other object that it owns is deleted."""

    objects: Sequence[Json] = ()
    condition: ConditionResult | None = None
    """None means that the component is switched off, and has no condition."""
    frozen: bool = False
    """If this is set, no object of the component is created, changed or deleted."""
    kept_prefixes: Sequence[str] = ()
    """The objects whose names start with one of these are left as they are."""
    condition_after_write: ConditionResult | None = None
    """Replaces `condition` if an object was written, for a condition that describes the stored objects."""
    accepts_foreign_objects: bool = False
    """Whether somebody else's object of the same name serves as well as ours."""


WAITING_FOR_CACHE = Plan(frozen=True)
"""The component's inputs have not been listed yet, so its objects and its condition stay as they are."""


@dataclass(frozen=True)
class Component:
    condition_type: str
    kinds: Sequence[Kind[Any]]
    """The kinds of its objects. They are created in this order, and deleted in the reverse order."""
    plan: Callable[[Snapshot], Plan]
    essential: bool = False
    """Whether pods can get no GPU without it. The policy is `Ready` only if the component is."""
    part: str | None = None
    """The value of `PART_LABEL` on its objects, which tells them from others of the same kinds."""

    def owns(self, item: KubeObject) -> bool:
        return item["metadata"].get("labels", {}).get(PART_LABEL) == self.part
