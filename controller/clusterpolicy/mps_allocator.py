"""Allocates the claims of the MPS pods.

The scheduler cannot: an MPS pod needs exactly the devices that another claim has, which may be partitions
that exist only once that claim is prepared. So its claim names a DeviceClass that does not exist, and gets a
device that stands for the other claim. Only those who may write a claim's status can ask for that device.
"""

from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.controller.cache.index import Index
from gpuyard.controller.cache.physicalgpu import ClaimView
from gpuyard.controller.clusterpolicy.components import mps
from gpuyard.domain.device_config import MPS_DEVICE_PREFIX
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError


@dataclass(frozen=True)
class Unallocated:
    """The claim of an MPS pod that waits for us."""

    name: str
    version: str
    served_uid: str

    @classmethod
    def of(cls, namespace: str, claim: Json) -> "Unallocated | None":
        metadata = claim["metadata"]
        if metadata["namespace"] != namespace or "allocation" in claim.get("status", {}):
            return None
        if kinds.is_terminating(claim) or not (served_uid := mps.served_uid(metadata.get("labels", {}))):
            return None
        return cls(metadata["name"], metadata["resourceVersion"], served_uid)


class MpsAllocator:
    def __init__(self, client: Client, claims: Index[ClaimView], namespace: str) -> None:
        self._client = client
        self._namespace = namespace
        self.loop = ControlLoop("MPS claims", self._allocate, None, longest_wait=client.timeout)
        self.index = Index(kinds.RESOURCE_CLAIM, partial(Unallocated.of, namespace), self.loop.trigger)
        self._served = claims.add_index(
            lambda claim: [uid for uid, _, _ in claim.mps], lambda _: self.loop.trigger()
        )

    async def _allocate(self) -> None:
        """One claim's failure does not hold up the others."""
        failure = None
        for claim in self.index.values():
            for served in list(self._served.get(claim.served_uid, {}).values()):
                try:
                    await self._client.patch(
                        f"{kinds.RESOURCE_CLAIM.path(self._namespace, claim.name)}/status",
                        {
                            "metadata": {"resourceVersion": claim.version},
                            "status": {"allocation": _allocation(*min(served.mps))},
                        },
                    )
                except ApiError as error:
                    # The watch brings the news of a claim that has changed or gone.
                    if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                        failure = error
                self.loop.report_progress()
        if failure:
            raise failure


def _allocation(served_uid: str, driver: str, node: str) -> Json:
    result = {
        "request": mps.REQUEST,
        "driver": driver,
        "pool": node,
        "device": MPS_DEVICE_PREFIX + served_uid,
    }
    on_node = {"key": "metadata.name", "operator": "In", "values": [node]}
    return {
        "devices": {"results": [result | {"tolerations": mps.TOLERATIONS}]},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
    }
