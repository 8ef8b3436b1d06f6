"""Runs the ClaimStore's blocking calls for the event loop, and reads the claims into the node's state."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TypeVar, TypeVarTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.control_loop import STARTING
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim
from gpuyard.kubeletplugin.cdi.device_metadata import MetadataFiles
from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.state import StateStore

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

REFRESH_DELAY_SECONDS = 0.3
"""How long after an allocation the state is read again. By then the kubelet lists the pod, and the pod no
longer waits for us. It is soon enough for the history to have even the shortest job."""

_RENEW_SECONDS = 1


class PreparedClaims:
    def __init__(self, store: StateStore, claim_store: ClaimStore, pod_resources: PodResources) -> None:
        self._store = store
        self._claim_store = claim_store
        self._pod_resources = pod_resources
        self._reserved_pods: dict[ClaimKey, tuple[str, ...]] = {}
        # A single thread keeps the calls in order, and finishes one that the kubelet has given up on.
        self._thread = ThreadPoolExecutor(1, "checkpoint")

    async def refresh(self) -> Collection[PreparedClaim]:
        """Read the checkpoint, which another agent may have changed, into the node's state."""
        stored = await self._call(self._claim_store.claims)
        self._reserved_pods = {key: self._reserved_pods.get(key, ()) for key in stored}
        claims = tuple(replace(claim, pods=self._reserved_pods[key]) for key, claim in stored.items())
        self._store.update(claims=claims)
        return claims

    async def reserve(self, claim: PreparedClaim) -> None:
        """Save a claim that has no CDI spec yet, before its devices are changed. Raise if it is refused."""
        if refused := await self._call(self._claim_store.prepare, [(claim, None)]):
            raise GpuyardError(refused[claim.key])
        await self.refresh()

    async def prepare(
        self, claims: Sequence[tuple[PreparedClaim, bytes]], metadata: Mapping[ClaimKey, MetadataFiles]
    ) -> dict[ClaimKey, str]:
        """Save the claims with their CDI specs, and return why any was refused."""
        try:
            refused = await self._call(self._claim_store.prepare, claims, metadata) if claims else {}
        except GpuyardError as error:
            refused = {claim.key: str(error) for claim, _ in claims}
        self._reserved_pods |= {claim.key: claim.pods for claim, _ in claims}
        return refused

    async def unprepare(self, keys: Collection[ClaimKey]) -> list[PreparedClaim]:
        return await self._call(self._claim_store.unprepare, keys)

    async def restore(
        self,
        claims: Sequence[tuple[PreparedClaim, bytes | None]],
        device_node_owners: Mapping[str, str],
        metadata: Mapping[ClaimKey, MetadataFiles],
    ) -> None:
        await self._call(self._claim_store.restore, claims, device_node_owners, metadata)

    async def mark_allocated(self, driver: str, devices: Collection[str]) -> None:
        """Record an allocation of the device plugin. Raise if a claim has one of the devices."""
        await self._call(self._claim_store.mark_allocated, driver, devices)
        self._pod_resources.loop.trigger_after(REFRESH_DELAY_SECONDS)

    @asynccontextmanager
    async def withheld(self, driver: str, devices: Collection[str]) -> AsyncIterator[None]:
        """Keep every agent from preparing these devices meanwhile. Raise if a claim has one of them."""

        async def renew() -> None:
            while True:  # A marker soon expires, so that a crash blocks nothing for long.
                await asyncio.sleep(_RENEW_SECONDS)
                with suppress(GpuyardError):
                    await self._call(self._claim_store.mark_allocated, driver, devices)

        await self._call(self._claim_store.mark_allocated, driver, devices)
        renewal = asyncio.create_task(renew())
        try:
            yield
        finally:
            renewal.cancel()
            await self._call(self._claim_store.unmark_allocated, driver, devices)

    async def _call(self, method: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if (
            self._pod_resources.loop.problem == STARTING
        ):  # A lost checkpoint is rebuilt from the kubelet's list.
            await self._pod_resources.loop.run_and_wait()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, method, *arguments)
        except OSError as error:
            raise GpuyardError(f"cannot update the checkpoint or the CDI files: {error}") from None
