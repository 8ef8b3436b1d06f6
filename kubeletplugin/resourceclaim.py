"""Reads our part of a ResourceClaim's allocation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.kube.claims import reserved_groups, reserved_pods
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import RESOURCE_CLAIM
from gpuyard.kubeletplugin.cdi.device_metadata import is_pod_claim_name

_POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"


@dataclass(frozen=True)
class OpaqueConfig:
    position: int
    """Among the allocation's."""
    parameters: Any
    names_request: bool
    """Whether it names the request, and is not just meant for all."""


@dataclass(frozen=True)
class AllocationResult:
    request: str
    """Without the subrequest of a `firstAvailable`, as containers name it."""
    device: str
    admin: bool
    shared: bool
    device_class: str | None
    configs: Sequence[OpaqueConfig]
    """Those that apply, the highest in rank first."""
    consumed: Mapping[str, str] = field(default_factory=dict)
    full_request: str | None = None
    """With the subrequest, as the allocation names it."""


async def fetch(client: Client, namespace: str, name: str) -> Json | None:
    return await client.get_or_none(RESOURCE_CLAIM.path(namespace, name))


def allocation_results(claim: Json | None, uid: str, driver: str, pool: str) -> list[AllocationResult]:
    """Raises GpuyardError unless this is the claim with `uid`, allocated, and on this node."""
    if claim is None:
        raise GpuyardError("it no longer exists")
    if claim["metadata"]["uid"] != uid:
        raise GpuyardError(f"it was replaced by one with the UID {claim['metadata']['uid']}")
    if (allocation := claim.get("status", {}).get("allocation")) is None:
        raise GpuyardError("it is not allocated")
    devices = allocation.get("devices", {})
    ours = [result for result in devices.get("results", []) if result["driver"] == driver]
    if ours and all(result["pool"] != pool for result in ours):
        raise GpuyardError(f"its GPUs are on {ours[0]['pool']}, and this node is {pool}")
    classes = {
        "/".join(filter(None, (request["name"], form.get("name")))): form.get("deviceClassName")
        for request in claim.get("spec", {}).get("devices", {}).get("requests", ())
        for form in request.get("firstAvailable") or [request.get("exactly", {})]
    }
    return [
        AllocationResult(
            request=result["request"].partition("/")[0],
            device=result["device"],
            admin=bool(result.get("adminAccess")),
            shared="shareID" in result,
            device_class=classes.get(result["request"]),
            configs=_ranked(devices.get("config", ()), driver, result["request"]),
            consumed=result.get("consumedCapacity", {}),
            full_request=result["request"],
        )
        for result in ours
        if result["pool"] == pool
    ]


def reserved_pod_names(claim: Json | None, uid: str) -> list[str]:
    """The names of the pods that the claim with `uid` is reserved for.

    It is empty if any consumer is not a pod, such as a PodGroup, since the list would then be incomplete.
    """
    if not claim or claim["metadata"]["uid"] != uid or reserved_groups(claim):
        return []
    return [pod["name"] for pod in reserved_pods(claim)]


def pod_claim_name(claim: Json | None) -> str | None:
    """Kubernetes notes it on a claim that it makes from a template. But anybody may write an annotation."""
    name = claim["metadata"].get("annotations", {}).get(_POD_CLAIM_NAME, "") if claim else ""
    return name if is_pod_claim_name(name) else None


def _ranked(configs: Sequence[Json], driver: str, request: str) -> list[OpaqueConfig]:
    """A claim's entry outranks a class's, and a later one an earlier. Entries are never merged."""
    names = {request, request.partition("/")[0]}
    ranked = sorted(enumerate(configs), key=lambda pair: pair[1].get("source") == "FromClaim")
    return [
        OpaqueConfig(position, config["opaque"].get("parameters"), bool(config.get("requests")))
        for position, config in reversed(ranked)
        if config.get("opaque", {}).get("driver") == driver and names & set(config.get("requests") or names)
    ]
