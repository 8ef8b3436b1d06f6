"""The history's clock, which ignores a jump of the controller's clock that the nodes' clocks did not make."""

import time
from collections.abc import Collection

from gpuyard.domain.journal import CLOCK_SKEW_SECONDS, CLOCK_STEP_SECONDS


class HistoryClock:
    """The nodes only vote between the time before a jump and the time after it, so no agent sets the clock.

    Each clock is kept as its offset from the monotonic clock.
    """

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._node_offsets: dict[str, float] = {}

    def now(self) -> float:
        wall = time.time()
        monotonic = time.monotonic()
        offset = wall - monotonic
        has_jumped = abs(offset - self._offset) > CLOCK_STEP_SECONDS
        if has_jumped and len(self._disagreeing_nodes(offset)) > len(self._disagreeing_nodes(self._offset)):
            return self._offset + monotonic
        self._offset = offset
        return wall

    def record_node_time(self, node: str, node_time: float) -> None:
        self._node_offsets[node] = node_time - time.monotonic()

    def retain_nodes(self, nodes: Collection[str]) -> None:
        """Forget the clocks of all other nodes."""
        self._node_offsets = {node: offset for node, offset in self._node_offsets.items() if node in nodes}

    def skewed_nodes(self) -> list[str]:
        return self._disagreeing_nodes(self.now() - time.monotonic())

    def _disagreeing_nodes(self, offset: float) -> list[str]:
        return [
            node
            for node, node_offset in self._node_offsets.items()
            if abs(node_offset - offset) > CLOCK_SKEW_SECONDS
        ]
