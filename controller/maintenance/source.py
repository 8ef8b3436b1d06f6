"""What the maintenance reconciler asks of each source of work."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import IntEnum, auto
from typing import ClassVar

from gpuyard.controller.maintenance.rollout import Rollout
from gpuyard.controller.maintenance.snapshot import FleetSnapshot


class Priority(IntEnum):
    """The order in which sources are offered room in the budget."""

    RECOVERY = auto()
    REMEDIATION = auto()
    RUNTIME = auto()
    DRIVER = auto()
    FIRMWARE = auto()
    MIG_RESET = auto()
    KERNEL_MODULE = auto()


class RolloutSource(ABC):
    priority: ClassVar[Priority]
    runs_without_policy: ClassVar[bool] = False

    @abstractmethod
    def has_work(self) -> bool:
        """Return whether there may be any rollout. It must be cheap, since it keeps an idle fleet idle."""

    @abstractmethod
    async def rollouts(self, snapshot: FleetSnapshot) -> list[Rollout]:
        """Return all of the source's work. A node whose rollout is missing is returned to service."""

    def is_up_to_date(self) -> bool:
        """Return false while `rollouts` would miss a change. The source then triggers maintenance itself."""
        return True

    def job_owners(self, snapshot: FleetSnapshot) -> Iterable[str]:
        """Return the owners whose Jobs must be kept, beside the owners of the rollouts."""
        return ()
