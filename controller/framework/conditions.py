"""ConditionResult, in which every reconciler reports a condition."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gpuyard.kube.conditions import make_condition
from gpuyard.kube.objects import Condition


@dataclass(frozen=True)
class ConditionResult:
    """A condition without its type and its times."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    transient: bool = False
    """Whether a status other than True is expected, so that it causes no warning and is not an error."""

    @property
    def is_error(self) -> bool:
        return self.status != "True" and not self.transient

    def to_condition(self, item: Mapping[str, Any], condition_type: str) -> Condition:
        """Return the condition for the status of `item`. Its transition time changes only with its status."""
        return make_condition(item, condition_type, self.status, self.reason, self.message)
