"""Releases holds that the kubelet will never unprepare, as after it lost its own state."""

from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.daemon.events import Events
from gpuyard.kube.client import Client
from gpuyard.kubeletplugin import claims
from gpuyard.kubeletplugin.holds import Hold, Key
from gpuyard.kubeletplugin.preparer import Preparer
from gpuyard.kubeletplugin.settings import KUBELET_CHECKPOINT
from gpuyard.kubeletplugin.state import Node


class Sweeper:
    """A claim that is gone proves nothing, since a force-deleted pod's container runs on. But the
    kubelet writes a claim's UID to its own checkpoint before it prepares, and keeps it until it has
    unprepared. So a hold goes only if neither knows it, on two sweeps in a row.
    """

    def __init__(
        self, kubelet_root: Path, node: Node, client: Client, preparer: Preparer, events: Events
    ) -> None:
        self._kubelet_checkpoint = kubelet_root / KUBELET_CHECKPOINT
        self._node = node
        self._client = client
        self._preparer = preparer
        self._events = events
        self._suspects: set[Key] = set()

    async def sweep(self) -> None:
        earlier, self._suspects = self._suspects, set()
        if not self._node.state.leading:
            return
        for hold in await self._preparer.holds():
            if self._kubelet_forgot(hold) and await self._claim_is_gone(hold):
                self._suspects.add(hold.key)
                if hold.key in earlier and self._kubelet_forgot(hold):
                    await self._preparer.unprepare([hold.key])
                    self._events.warn(
                        "StaleClaimReleased", f"released {hold}, which the kubelet no longer knows"
                    )

    def _kubelet_forgot(self, hold: Hold) -> bool:
        try:
            known = self._kubelet_checkpoint.read_bytes()
        except OSError:
            return False
        # The name of the list shows that this kubelet's format is still plain text.
        return b"ClaimInfoStateList" in known and hold.uid.encode() not in known

    async def _claim_is_gone(self, hold: Hold) -> bool:
        if not (hold.namespace and hold.name):
            return True
        claim = await claims.fetch(self._client, hold.namespace, hold.name)
        try:
            return not claims.results(claim, hold.uid, hold.driver, self._node.name)
        except GpuyardError:
            return True
