"""The history's clock, which does not follow a step of the controller's clock that the nodes did not make."""

import time
from collections.abc import Collection

from gpuyard.domain.journal import CLOCK_SKEW_SECONDS, CLOCK_STEP_SECONDS


class HistoryClock:
    """The nodes only choose between the time before a step and after it, so no agent can set the clock."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._node_offsets: dict[str, float] = {}

    def now(self) -> float:
        wall, elapsed = time.time(), time.monotonic()
        offset = wall - elapsed
        stepped = abs(offset - self._offset) > CLOCK_STEP_SECONDS
        if stepped and len(self._disagreeing(offset)) > len(self._disagreeing(self._offset)):
            return self._offset + elapsed
        self._offset = offset
        return wall

    def record_node_time(self, node: str, its_time: float) -> None:
        self._node_offsets[node] = its_time - time.monotonic()

    def retain_nodes(self, nodes: Collection[str]) -> None:
        self._node_offsets = {node: offset for node, offset in self._node_offsets.items() if node in nodes}

    def skewed_nodes(self) -> list[str]:
        return self._disagreeing(self.now() - time.monotonic())

    def _disagreeing(self, offset: float) -> list[str]:
        return [node for node, its in self._node_offsets.items() if abs(its - offset) > CLOCK_SKEW_SECONDS]
