"""What a component is: a pure function from a snapshot to the objects that should exist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube.kinds import Kind


@dataclass(frozen=True)
class Plan:
    objects: Sequence[Json] = ()
    condition: ConditionResult | None = None
    """None for a component that is switched off."""
    frozen: bool = False
    """Whatever exists is left as it is."""
    kept_prefixes: Sequence[str] = ()
    """The same for only the objects whose names start with one of these."""
    condition_after_write: ConditionResult | None = None
    """In place of a verdict that was about the objects as they were."""
    accepts_foreign_objects: bool = False
    """Whether somebody else's object of the same name serves as well as ours."""


WAITING_FOR_CACHE = Plan(frozen=True)
"""What it follows from has not been listed. The objects and the condition stay as they are."""


@dataclass(frozen=True)
class Component:
    condition_type: str
    kinds: Sequence[Kind]
    """Objects are made in this order, and removed in the reverse."""
    plan: Callable[[Snapshot], Plan]
    essential: bool = False
    """Whether pods get no GPU without it."""
    part: str | None = None
    """Tells its objects from those of the same kinds that another component makes."""

    def owns(self, item: Json) -> bool:
        return bool(item["metadata"].get("labels", {}).get(PART_LABEL) == self.part)
