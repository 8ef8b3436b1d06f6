"""Reads the part of a ResourceClaim's allocation that concerns one driver on this node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.kube.claims import reserved_groups, reserved_pods
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import RESOURCE_CLAIM
from gpuyard.kube.objects import ResourceClaim
from gpuyard.kubeletplugin.cdi.device_metadata import is_pod_claim_name

_POD_CLAIM_NAME_ANNOTATION = "resource.kubernetes.io/pod-claim-name"


@dataclass(frozen=True)
class OpaqueConfig:
    position: int
    """The config's index among those of the allocation."""
    parameters: Any
    names_request: bool
    """Whether the config names the request. If not, it is meant for all requests."""


@dataclass(frozen=True)
class AllocationResult:
    """One allocated device."""

    request: str
    """The request's name as containers use it, without the subrequest of a `firstAvailable`."""
    device: str
    admin: bool
    shared: bool
    device_class: str | None
    configs: Sequence[OpaqueConfig]
    """The configs that apply to the request, with the highest precedence first."""
    consumed: Mapping[str, str] = field(default_factory=dict)
    full_request: str | None = None
    """The request's name as the allocation has it, with the subrequest."""


async def fetch(client: Client, namespace: str, name: str) -> ResourceClaim | None:
    return await client.get_or_none(RESOURCE_CLAIM.path(namespace, name))


def allocation_results(
    claim: ResourceClaim | None, uid: str, driver: str, pool: str
) -> list[AllocationResult]:
    """Raise GpuyardError unless this is the claim with `uid`, and it is allocated on this node."""
    if claim is None:
        raise GpuyardError("it no longer exists")
    if claim["metadata"]["uid"] != uid:
        raise GpuyardError(f"it was replaced by one with the UID {claim['metadata']['uid']}")
    allocation = claim.get("status", {}).get("allocation")
    if allocation is None:
        raise GpuyardError("it is not allocated")
    devices = allocation.get("devices", {})
    results = [result for result in devices.get("results", []) if result["driver"] == driver]
    if results and all(result["pool"] != pool for result in results):
        raise GpuyardError(f"its GPUs are on {results[0]['pool']}, and this node is {pool}")
    device_classes = _device_classes(claim)
    return [
        AllocationResult(
            request=result["request"].partition("/")[0],
            device=result["device"],
            admin=bool(result.get("adminAccess")),
            shared="shareID" in result,
            device_class=device_classes.get(result["request"]),
            configs=_configs_by_precedence(devices.get("config", ()), driver, result["request"]),
            consumed=result.get("consumedCapacity", {}),
            full_request=result["request"],
        )
        for result in results
        if result["pool"] == pool
    ]


def reserved_pod_names(claim: ResourceClaim | None, uid: str) -> list[str]:
    """Return the names of the pods that the claim with `uid` is reserved for.

    The list is empty if any consumer is not a pod, such as a PodGroup, since it would then be incomplete.
    """
    if not claim or claim["metadata"]["uid"] != uid or reserved_groups(claim):
        return []
    return [pod["name"] for pod in reserved_pods(claim)]


def pod_claim_name(claim: ResourceClaim | None) -> str | None:
    """Return the pod's name for a claim that was made from a template.

    Kubernetes puts it in an annotation. Anybody may write one, so it is checked before it goes into a path.
    """
    name = claim["metadata"].get("annotations", {}).get(_POD_CLAIM_NAME_ANNOTATION, "") if claim else ""
    return name if is_pod_claim_name(name) else None


def _device_classes(claim: ResourceClaim) -> dict[str, str | None]:
    """Return the DeviceClass of each request and of each `request/subrequest`."""
    classes = {}
    for request in claim.get("spec", {}).get("devices", {}).get("requests", ()):
        classes[request["name"]] = request.get("exactly", {}).get("deviceClassName")
        for subrequest in request.get("firstAvailable") or ():
            classes[f"{request['name']}/{subrequest['name']}"] = subrequest.get("deviceClassName")
    return classes


def _configs_by_precedence(configs: Sequence[Json], driver: str, request: str) -> list[OpaqueConfig]:
    """A claim's config outranks a class's, and a later one outranks an earlier. They are never merged."""
    request_names = {request, request.partition("/")[0]}
    lowest_first = sorted(enumerate(configs), key=lambda pair: pair[1].get("source") == "FromClaim")
    found = []
    for position, config in reversed(lowest_first):
        named = config.get("requests")
        applies = not named or not request_names.isdisjoint(named)
        if applies and config.get("opaque", {}).get("driver") == driver:
            found.append(OpaqueConfig(position, config["opaque"].get("parameters"), bool(named)))
    return found
