from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ConditionResult:
    """It becomes a condition. One that is `expected` to pass by itself is no error."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    transient: bool = False

    @property
    def is_error(self) -> bool:
        return self.status != "True" and not self.transient
