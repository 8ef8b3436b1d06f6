"""Unprepares the claims that the kubelet will never unprepare, as after it has lost its own state.

That a ResourceClaim is gone proves nothing, since a force-deleted pod's containers keep running. But the
kubelet writes a claim's UID to its own checkpoint before it prepares, and keeps it there until it has
unprepared. So a claim is released only if neither the API server nor the kubelet knows it, twice in a row.
"""

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin import resourceclaim
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim
from gpuyard.kubeletplugin.checkpoint.prepared_claims import PreparedClaims
from gpuyard.kubeletplugin.config import KUBELET_CHECKPOINT, Settings
from gpuyard.kubeletplugin.dra.prepare import ClaimPreparer
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder

_RECHECK_INTERVALS = 12


class AbandonedClaimCollector:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        client: Client,
        events: EventRecorder,
        claims: PreparedClaims,
        preparer: ClaimPreparer,
    ) -> None:
        self._kubelet_checkpoint = settings.kubelet_root / KUBELET_CHECKPOINT
        self._store = store
        self._client = client
        self._events = events
        self._claims = claims
        self._preparer = preparer
        self._suspects: set[ClaimKey] = set()
        self.loop = ControlLoop("stale claims", self._collect, settings.recheck_interval * _RECHECK_INTERVALS)

    async def _collect(self) -> None:
        earlier_suspects = self._suspects
        self._suspects = set()
        if not self._store.state.is_leader:
            return
        for claim in await self._claims.refresh():
            if self._kubelet_forgot(claim) and await self._is_gone(claim):
                self._suspects.add(claim.key)
                # The kubelet is checked again, as it may have prepared the claim during the API call.
                if claim.key in earlier_suspects and self._kubelet_forgot(claim):
                    await self._preparer.unprepare([claim.key])
                    message = f"released {claim}, which the kubelet no longer knows"
                    self._events.warning("StaleClaimReleased", message)

    def _kubelet_forgot(self, claim: PreparedClaim) -> bool:
        try:
            known = self._kubelet_checkpoint.read_bytes()
        except OSError:
            return False
        # The name of the list shows that this kubelet's format is still plain text.
        return b"ClaimInfoStateList" in known and claim.uid.encode() not in known

    async def _is_gone(self, claim: PreparedClaim) -> bool:
        if not (claim.namespace and claim.name):
            return True
        body = await resourceclaim.fetch(self._client, claim.namespace, claim.name)
        try:
            return not resourceclaim.allocation_results(body, claim.uid, claim.driver, self._store.name)
        except GpuyardError:
            return True
