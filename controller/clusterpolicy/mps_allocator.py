"""Allocates the claims of the MPS pods.

The scheduler cannot do that. An MPS pod needs exactly the devices of another claim, which may be partitions
that exist only once that claim is prepared. So the pod's claim names a DeviceClass that does not exist, and
is given a device that stands for the other claim. Only those who may write a claim's status can get it.
"""

from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.controller.clusterpolicy.components import mps
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.domain.device_config import MPS_DEVICE_PREFIX
from gpuyard.kube import kinds
from gpuyard.kube.claims import local_allocation
from gpuyard.kube.errors import ApiError
from gpuyard.kube.objects import ResourceClaim


@dataclass(frozen=True)
class PendingClaim:
    """The claim of an MPS pod that has not been allocated yet."""

    name: str
    resource_version: str
    served_uid: str
    """The UID of the workload's claim that the MPS pod is for."""

    @classmethod
    def from_object(cls, namespace: str, claim: ResourceClaim) -> "PendingClaim | None":
        metadata = claim["metadata"]
        if metadata["namespace"] != namespace or "allocation" in claim.get("status", {}):
            return None
        served_uid = mps.served_uid(metadata.get("labels", {}))
        if not served_uid or kinds.is_terminating(claim):
            return None
        return cls(metadata["name"], metadata["resourceVersion"], served_uid)


class MpsAllocator(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "MPS claims")
        self._namespace = context.installation.namespace
        # The view filters by namespace, so that this shares the cache's watch of all claims.
        self._pending = self.cache.watch(
            kinds.RESOURCE_CLAIM, partial(PendingClaim.from_object, self._namespace)
        )
        # A workload waits for each allocation, so these triggers are not debounced.
        self._pending.on_change(self.loop.trigger)
        self._served_claims = self.cache.claims.add_index(
            lambda claim: [uid for uid, _, _ in claim.mps], lambda _: self.loop.trigger()
        )

    async def reconcile(self) -> None:
        """One claim's failure does not hold up the others."""
        failure = None
        for claim in self._pending.values():
            for served in list(self._served_claims.get(claim.served_uid, {}).values()):
                try:
                    await self._allocate(claim, _allocation(*min(served.mps)))
                except ApiError as error:
                    # If the claim has changed or gone, its watch event causes another reconcile.
                    if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                        failure = error
                self.loop.report_progress()
        if failure:
            raise failure

    async def _allocate(self, claim: PendingClaim, allocation: Json) -> None:
        patch = {
            "metadata": {"resourceVersion": claim.resource_version},
            "status": {"allocation": allocation},
        }
        path = kinds.RESOURCE_CLAIM.path(self._namespace, claim.name)
        self._pending.record_write(await self.client.patch(f"{path}/status", patch))


def _allocation(served_uid: str, driver: str, node: str) -> Json:
    return local_allocation(mps.REQUEST, driver, node, MPS_DEVICE_PREFIX + served_uid)
