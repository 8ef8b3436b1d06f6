"""Releases holds that the kubelet will never unprepare, as after it lost its own state."""

from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.client import Client
from gpuyard.kubeletplugin import resourceclaim
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim
from gpuyard.kubeletplugin.config import KUBELET_CHECKPOINT
from gpuyard.kubeletplugin.dra.prepare import ClaimPreparer
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder


class AbandonedClaimCollector:
    """A claim that is gone proves nothing, since a force-deleted pod's container runs on. But the
    kubelet writes a claim's UID to its own checkpoint before it prepares, and keeps it until it has
    unprepared. So a hold goes only if neither knows it, on two sweeps in a row.
    """

    def __init__(
        self,
        kubelet_root: Path,
        node: StateStore,
        client: Client,
        preparer: ClaimPreparer,
        events: EventRecorder,
    ) -> None:
        self._kubelet_checkpoint = kubelet_root / KUBELET_CHECKPOINT
        self._node = node
        self._client = client
        self._preparer = preparer
        self._events = events
        self._suspects: set[ClaimKey] = set()

    async def collect(self) -> None:
        earlier, self._suspects = self._suspects, set()
        if not self._node.state.is_leader:
            return
        for hold in await self._preparer.holds():
            if self._kubelet_forgot(hold) and await self._claim_is_gone(hold):
                self._suspects.add(hold.key)
                if hold.key in earlier and self._kubelet_forgot(hold):
                    await self._preparer.unprepare([hold.key])
                    self._events.warning(
                        "StaleClaimReleased", f"released {hold}, which the kubelet no longer knows"
                    )

    def _kubelet_forgot(self, hold: PreparedClaim) -> bool:
        try:
            known = self._kubelet_checkpoint.read_bytes()
        except OSError:
            return False
        # The name of the list shows that this kubelet's format is still plain text.
        return b"ClaimInfoStateList" in known and hold.uid.encode() not in known

    async def _claim_is_gone(self, hold: PreparedClaim) -> bool:
        if not (hold.namespace and hold.name):
            return True
        claim = await resourceclaim.fetch(self._client, hold.namespace, hold.name)
        try:
            return not resourceclaim.allocation_results(claim, hold.uid, hold.driver, self._node.name)
        except GpuyardError:
            return True
