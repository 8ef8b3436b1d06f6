"""Finds the prepared claims whose devices the scheduler takes for free, as after a force delete."""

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
    """A prepare refuses such a device, so a pod that was sent to it would wait while other GPUs are free.

    The API server is asked only about claims that the kubelet does not list, so an idle node asks nothing.
    """

    def __init__(
        self,
        node: StateStore,
        client: Client,
        holds: Callable[[], Awaitable[Collection[PreparedClaim]]],
        interval: float,
    ) -> None:
        self._node = node
        self._client = client
        self._holds = holds
        self._seen: set[ClaimKey] | None = None
        self.loop = ControlLoop("stale claim check", self._check, interval, longest_wait=client.timeout * 3)
        node.update(stale_claims=None)
        node.subscribe(self.loop.trigger, lambda state: state.usage and state.usage.claims)

    async def _check(self) -> None:
        if self._seen is None:
            try:
                await self._holds()
            except GpuyardError as error:  # The preparer's own chore reports it.
                log.debug("cannot look for stale claims yet: %s", error)
        state = self._node.state
        # A claim that has just been prepared is not listed yet, so it waits for the next pass.
        suspects = [
            hold
            for hold in state.claims
            if hold.occupied and (self._seen is None or hold.key in self._seen)
            if (state.usage and hold.key not in state.usage.claims) or self._was_stale(hold)
        ]
        self._seen = {hold.key for hold in state.claims}
        verdicts = await asyncio.gather(*map(self._is_stale, suspects))
        stale = (hold.key for hold, verdict in zip(suspects, verdicts, strict=True) if verdict)
        self._node.update(stale_claims=frozenset(stale))

    def _was_stale(self, hold: PreparedClaim) -> bool:
        return hold.key in (self._node.state.stale_claims or ())

    async def _is_stale(self, hold: PreparedClaim) -> bool:
        if not (hold.namespace and hold.name):  # It was rebuilt from a CDI file, and no pod is known for it.
            return True
        try:
            claim = await resourceclaim.fetch(self._client, hold.namespace, hold.name)
        except GpuyardError as error:
            log.debug("cannot tell whether %s is stale: %s", hold, error)
            return self._was_stale(hold)
        try:
            results = resourceclaim.allocation_results(claim, hold.uid, hold.driver, self._node.name)
        except GpuyardError:
            return True
        return not hold.occupied <= {result.device for result in results}
