"""Chooses the mode that will serve a cluster's present workloads."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from gpuyard.allocator.device_plugins import gpu_resources, vendor_of
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.shared.output import counted
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import Node, ResourceClaim
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, extended_resources
from gpuyard.vendors.registry import vendor_profile

_POD_PAGE = 500
_PER_NODE = "`kubectl gpu migrate start --to` can give a node the other mode"


@dataclass(frozen=True)
class Usage:
    """How the GPUs of the imported vendors are asked for and offered today."""

    resource_pods: int = 0
    """The number of unfinished pods that ask for an extended resource."""
    claims: int = 0
    plugin_nodes: int = 0
    """The number of nodes on which a device plugin offers GPUs."""
    has_slices: bool = False
    dra_serves_resources: bool = False


async def read_usage(client: Client, vendors: Collection[str], nodes: Sequence[Node]) -> Usage:
    drivers = {vendor_profile(vendor).driver for vendor in vendors}
    resource_pods, claims, classes, has_slices = await asyncio.gather(
        _count_resource_pods(client, vendors),
        client.list_or_none(kinds.RESOURCE_CLAIM.path()),
        client.list_or_none(kinds.DEVICE_CLASS.path()),
        _has_slices(client, drivers),
    )
    return Usage(
        resource_pods=resource_pods,
        claims=sum(_is_workloads_claim(claim, drivers) for claim in claims or ()),
        plugin_nodes=sum(
            any(count and vendor_of(name) in vendors for name, count in gpu_resources(node).items())
            for node in nodes
        ),
        has_slices=has_slices,
        dra_serves_resources=any(
            vendor_of(device_class["spec"].get("extendedResourceName", "")) in vendors
            for device_class in classes or ()
        ),
    )


async def _has_slices(client: Client, drivers: Collection[str]) -> bool:
    for driver in drivers:
        if await client.list_table(kinds.RESOURCE_SLICE.path(), {"fieldSelector": f"spec.driver={driver}"}):
            return True
    return False


async def _count_resource_pods(client: Client, vendors: Collection[str]) -> int:
    """The pods are counted a page at a time, since a large cluster's would not fit in a laptop's memory."""
    count = 0
    query: dict[str, str | int] = {"fieldSelector": UNFINISHED_PODS_SELECTOR, "limit": _POD_PAGE}
    async for page in client.list_pages(kinds.POD.path(), query, client.timeout):
        for pod in page["items"]:
            count += any(vendor_of(name) in vendors for name in extended_resources(pod["spec"]))
    return count


def _is_workloads_claim(claim: ResourceClaim, drivers: Collection[str]) -> bool:
    """A claim with admin access is a validator's or an exporter's."""
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    return any(result["driver"] in drivers and not result.get("adminAccess") for result in results)


def choose_mode(settings_modes: Mapping[str, Mode], usage: Usage | None) -> tuple[Mode, str]:
    """Return the mode, and the end of a sentence that says why."""
    if usage and (from_usage := _mode_in_use(usage)):
        return from_usage
    modes = set(settings_modes.values())
    if modes == {Mode.DRA}:
        return Mode.DRA, "the settings are those of a DRA driver"
    if modes == {Mode.DP}:
        return Mode.DP, "the settings are those of a device plugin"
    if Mode.DP in modes:
        return (
            Mode.DP,
            "one vendor's settings are those of a device plugin",
        )
    return Mode.DP, "nothing shows DRA in use; give --mode dra if your pods use ResourceClaims"


def _mode_in_use(usage: Usage) -> tuple[Mode, str] | None:
    claims = f"GPUs are allocated to {counted(usage.claims, 'ResourceClaim')}"
    pods = f"an extended resource is asked for by {counted(usage.resource_pods, 'pod')}"
    offered = f"a device plugin offers GPUs on {counted(usage.plugin_nodes, 'node')}"
    if usage.claims and not (usage.resource_pods or usage.plugin_nodes):
        return Mode.DRA, claims
    if usage.claims and usage.dra_serves_resources:
        return Mode.DRA, f"{claims}, and this cluster's DRA serves extended resources too"
    if usage.claims and usage.resource_pods:
        return Mode.DP, f"{pods}. However, {claims}, which only the mode dra serves; {_PER_NODE}"
    if usage.claims:
        return Mode.DRA, f"{claims}. However, {offered}; {_PER_NODE}"
    if usage.resource_pods and (usage.plugin_nodes or not usage.has_slices):
        return Mode.DP, pods
    if usage.plugin_nodes:
        return Mode.DP, offered
    if usage.has_slices:
        return Mode.DRA, "only a DRA driver offers GPUs"
    return None
