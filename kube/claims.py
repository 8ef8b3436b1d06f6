"""Finds the pods that use a ResourceClaim, and builds the allocations that the controller writes itself.

A claim that is reserved for a PodGroup does not list its pods.
"""

from collections.abc import Iterable

from gpuyard.api.json_types import Json
from gpuyard.domain.device_config import MPS_DEVICE_PREFIX
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import POD
from gpuyard.kube.objects import (
    DeviceRequestAllocationResult,
    Pod,
    ResourceClaim,
    ResourceClaimConsumerReference,
)
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR

TOLERATE_EVERY_TAINT = [{"operator": "Exists", "effect": effect} for effect in ("NoSchedule", "NoExecute")]


def local_allocation(request: str, driver: str, node: str, device: str) -> Json:
    """Return an allocation of one of the node's devices, from which no device taint evicts a pod."""
    result = {
        "request": request,
        "driver": driver,
        "pool": node,
        "device": device,
        "tolerations": TOLERATE_EVERY_TAINT,
    }
    on_node = {"key": "metadata.name", "operator": "In", "values": [node]}
    return {
        "devices": {"results": [result]},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
    }


def occupies_device(result: DeviceRequestAllocationResult) -> bool:
    """Return whether the result keeps others off its device. Admin access and an MPS pod's result do not."""
    return not (result.get("adminAccess") or result["device"].startswith(MPS_DEVICE_PREFIX))


def reserved_pods(claim: ResourceClaim) -> list[ResourceClaimConsumerReference]:
    """Return the entries of `reservedFor` that are pods."""
    return [consumer for consumer in _consumers(claim) if _is_pod(consumer)]


def reserved_groups(claim: ResourceClaim) -> list[ResourceClaimConsumerReference]:
    """Return the entries of `reservedFor` that are not pods, such as PodGroups."""
    return [consumer for consumer in _consumers(claim) if not _is_pod(consumer)]


def claim_names(pod: Pod) -> set[str]:
    """Return the claims that a pod refers to, by name or through a template."""
    entries = (
        *pod["spec"].get("resourceClaims", ()),
        *pod.get("status", {}).get("resourceClaimStatuses", ()),
    )
    return {entry["resourceClaimName"] for entry in entries if entry.get("resourceClaimName")}


class ClaimPodResolver:
    """Lists a namespace's pods at most once, and only for a claim that is reserved for a group."""

    def __init__(self, client: Client, node: str | None = None) -> None:
        """With a `node`, a group's pods count only once they are bound to that node."""
        self._client = client
        self._fields = (
            f"{UNFINISHED_PODS_SELECTOR},spec.nodeName={node}" if node else UNFINISHED_PODS_SELECTOR
        )
        self._by_namespace: dict[str, dict[str, list[str]]] = {}

    async def pod_names(self, claim: ResourceClaim) -> list[str]:
        names = [consumer["name"] for consumer in reserved_pods(claim)]
        if reserved_groups(claim):
            namespace = claim["metadata"]["namespace"]
            if namespace not in self._by_namespace:
                pods = await self._client.list_or_none(POD.path(namespace), {"fieldSelector": self._fields})
                self._by_namespace[namespace] = _names_by_claim(pods or ())
            names += self._by_namespace[namespace].get(claim["metadata"]["name"], ())
        return list(dict.fromkeys(names))


def _names_by_claim(pods: Iterable[Pod]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for pod in pods:
        for name in claim_names(pod):
            found.setdefault(name, []).append(pod["metadata"]["name"])
    return found


def _consumers(claim: ResourceClaim) -> list[ResourceClaimConsumerReference]:
    return list(claim.get("status", {}).get("reservedFor", ()))


def _is_pod(consumer: ResourceClaimConsumerReference) -> bool:
    return consumer["resource"] == "pods" and not consumer.get("apiGroup")
