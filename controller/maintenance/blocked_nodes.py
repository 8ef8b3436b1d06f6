"""Remembers for a short while which pods keep a maintenance from starting on a node.

Finding them costs a list of pods and a call to the agent. The budget does not limit how many nodes are
blocked, so the more there are, the longer each answer is kept.
"""

import time
from typing import NamedTuple

from gpuyard.controller.maintenance.rollout import Rollout, RolloutStrategy

_KEEP_SECONDS = 2
_KEEP_SECONDS_PER_NODE = 0.1


class _Entry(NamedTuple):
    strategy: RolloutStrategy
    expires: float
    blocker: str


class BlockedNodeCache:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Entry] = {}

    def get(self, rollout: Rollout, node: str) -> str | None:
        """An answer does not outlast a change of the strategy, which may allow the eviction."""
        entry = self._entries.get((rollout.owner, node))
        if entry and entry.strategy == rollout.strategy and time.monotonic() < entry.expires:
            return entry.blocker
        return None

    def put(self, rollout: Rollout, node: str, blocker: str) -> None:
        now = time.monotonic()
        self._entries = {key: entry for key, entry in self._entries.items() if now < entry.expires}
        expires = now + _KEEP_SECONDS + len(self._entries) * _KEEP_SECONDS_PER_NODE
        self._entries[rollout.owner, node] = _Entry(rollout.strategy, expires, blocker)
