"""What a component is: a pure function from a snapshot to the objects that should exist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from gpuyard.controller.snapshot import Snapshot
from gpuyard.kube.client import Json
from gpuyard.kube.kinds import Kind

PART_LABEL = "gpuyard.dev/part"


@dataclass(frozen=True)
class Verdict:
    """It becomes a condition. One that is `expected` to pass by itself is no error."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    expected: bool = False

    @property
    def is_error(self) -> bool:
        return self.status != "True" and not self.expected


@dataclass(frozen=True)
class Plan:
    objects: Sequence[Json] = ()
    verdict: Verdict | None = None
    """None for a component that is switched off."""
    frozen: bool = False
    """Whatever exists is left as it is."""
    kept: Sequence[str] = ()
    """The same for only the objects whose names start with one of these."""
    once_written: Verdict | None = None
    """In place of a verdict that was about the objects as they were."""
    others_will_do: bool = False
    """Whether somebody else's object of the same name serves as well as ours."""


NOT_YET = Plan(frozen=True)
"""What it follows from has not been listed. The objects and the condition stay as they are."""


@dataclass(frozen=True)
class Component:
    condition: str
    kinds: Sequence[Kind]
    """Objects are made in this order, and removed in the reverse."""
    plan: Callable[[Snapshot], Plan]
    essential: bool = False
    """Whether pods get no GPU without it."""
    part: str | None = None
    """Tells its objects from those of the same kinds that another component makes."""

    def owns(self, item: Json) -> bool:
        return bool(item["metadata"].get("labels", {}).get(PART_LABEL) == self.part)
