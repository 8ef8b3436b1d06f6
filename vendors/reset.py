"""An optional part of a vendor's adapter."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from gpuyard.domain.gpu import Gpu


@runtime_checkable
class SupportsReset(Protocol):
    """An adapter with GPUs whose partitioning mode changes only when they are reset."""

    async def reset(self, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        """Resets these GPUs together, and returns what `scan` now would.

        It raises if a process has one of them open, and never ends that process.
        """
