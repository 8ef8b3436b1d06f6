"""The pods that could not end without an agent."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.controller.cache.views import DRA_DRIVERS, SliceView
from gpuyard.domain.text import join_truncated
from gpuyard.kube import kinds
from gpuyard.kube.claims import ClaimPodResolver, occupies_device, reserved_groups
from gpuyard.kube.client import Client

_NAMED = 20


@dataclass(frozen=True, order=True)
class GpuConsumer:
    name: str
    """As `namespace/name`. A group that has no pod at the moment stands in for those that it will get."""
    node: str
    ours: bool = False
    """A vendor's daemon or an MPS pod, which we deploy and remove before the agent."""


async def list_claim_consumers(client: Client, slices: Collection[SliceView]) -> list[GpuConsumer]:
    """From the moment a claim is reserved: the kubelet will ask to unprepare it even if it never started.

    A claim in a pool that a vendor's own driver publishes is that driver's business.
    """
    theirs = {(item.driver, item.pool) for item in slices if not item.ours}
    found, users = set(), ClaimPodResolver(client)
    for claim in await client.list_or_none(kinds.RESOURCE_CLAIM.path()) or ():
        status, namespace = claim.get("status", {}), claim["metadata"]["namespace"]
        for result in status.get("allocation", {}).get("devices", {}).get("results", []):
            if result["driver"] in DRA_DRIVERS and (result["driver"], result["pool"]) not in theirs:
                names = await users.pod_names(claim) or _empty_groups(claim)
                ours = (
                    not occupies_device(result)
                    and MANAGED_BY.items() <= claim["metadata"].get("labels", {}).items()
                )
                found |= {GpuConsumer(f"{namespace}/{name}", result["pool"], ours) for name in names}
    return sorted(found)


def _empty_groups(claim: Json) -> list[str]:
    """The claim stays allocated, so the group's next pod would be sent to a node that has no agent."""
    return [f"{group['name']} (in {group['resource']}, with no pod yet)" for group in reserved_groups(claim)]


def workloads_only(holders: Sequence[GpuConsumer]) -> list[GpuConsumer]:
    return [holder for holder in holders if not holder.ours]


def join_names(holders: Sequence[GpuConsumer]) -> str:
    pods = list(dict.fromkeys(holder.name for holder in holders))
    return join_truncated(pods, _NAMED)
