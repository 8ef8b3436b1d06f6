"""Finds the prepared claims that are no longer allocated, as after a pod was force-deleted.

The scheduler takes such a claim's devices for free, but a prepare would refuse them. They are therefore
withdrawn, so that no pod waits for one while other GPUs are free.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin import resourceclaim
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim
from gpuyard.kubeletplugin.state import StateStore

log = logging.getLogger(__name__)


class StaleClaimDetector:
    """Only the claims that the kubelet does not list are fetched, so an idle node makes no API call."""

    def __init__(
        self,
        store: StateStore,
        client: Client,
        refresh_claims: Callable[[], Awaitable[Collection[PreparedClaim]]],
        interval: float,
    ) -> None:
        self._store = store
        self._client = client
        self._refresh_claims = refresh_claims
        self._keys_at_last_check: set[ClaimKey] | None = None
        self.loop = ControlLoop("stale claim check", self._check, interval, longest_wait=client.timeout * 3)
        store.update(stale_claims=None)
        store.subscribe(self.loop.trigger, lambda state: state.usage and state.usage.claims)

    async def _check(self) -> None:
        if self._keys_at_last_check is None:
            try:
                await self._refresh_claims()
            except GpuyardError as error:  # The preparer's own loop reports the failure.
                log.debug("cannot look for stale claims yet: %s", error)
        claims = self._store.state.claims
        suspects = list(filter(self._may_be_stale, claims))
        self._keys_at_last_check = {claim.key for claim in claims}
        answers = await asyncio.gather(*map(self._is_stale, suspects))
        stale = (claim.key for claim, is_stale in zip(suspects, answers, strict=True) if is_stale)
        self._store.update(stale_claims=frozenset(stale))

    def _may_be_stale(self, claim: PreparedClaim) -> bool:
        # The kubelet does not yet list a claim that has just been prepared, so that waits for the next check.
        is_new = self._keys_at_last_check is not None and claim.key not in self._keys_at_last_check
        if is_new or not claim.occupied:
            return False
        usage = self._store.state.usage
        return (usage is not None and claim.key not in usage.claims) or self._was_stale(claim)

    def _was_stale(self, claim: PreparedClaim) -> bool:
        return claim.key in (self._store.state.stale_claims or ())

    async def _is_stale(self, claim: PreparedClaim) -> bool:
        if not (
            claim.namespace and claim.name
        ):  # It was rebuilt from a CDI file, and no pod is known for it.
            return True
        try:
            body = await resourceclaim.fetch(self._client, claim.namespace, claim.name)
        except GpuyardError as error:
            log.debug("cannot tell whether %s is stale: %s", claim, error)
            return self._was_stale(claim)
        try:
            results = resourceclaim.allocation_results(body, claim.uid, claim.driver, self._store.name)
        except GpuyardError:
            return True
        return not claim.occupied <= {result.device for result in results}
