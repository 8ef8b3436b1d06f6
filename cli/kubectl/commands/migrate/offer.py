"""What a node offers to pods, in a form that is the same whichever stack serves it, and in either mode."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from gpuyard.allocator.device import parse_amount
from gpuyard.allocator.device_plugins import gpu_resources, is_left_to_device_plugin, vendor_of
from gpuyard.allocator.errors import CelError, Unsupported
from gpuyard.allocator.requests import NO_CLAIM, DeviceRequest, PodRequests, class_filter, classes_by_resource
from gpuyard.allocator.search import Search
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import DEVICE_CLASS, RESOURCE_SLICE
from gpuyard.kube.objects import Node
from gpuyard.kube.taint_rules import list_taint_rules
from gpuyard.vendors.registry import vendor_profiles


@dataclass(frozen=True)
class NodeOffer:
    resources: Mapping[str, int]
    """How much of each extended resource for GPUs the node has in service, whether or not it is free."""
    labels: Mapping[str, str]
    """The vendors' labels that describe the hardware."""

    def to_json(self) -> Json:
        return {"resources": dict(self.resources), "labels": dict(self.labels)}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        resources = {name: int(count) for name, count in stored["resources"].items()}
        return cls(resources, {key: str(value) for key, value in stored["labels"].items()})

    def missing_resources(self, before: "NodeOffer") -> list[str]:
        """Describe each resource of which the node offers less than it did."""
        return [
            f"{name}: {count} -> {self.resources.get(name, 0)}"
            for name, count in sorted(before.resources.items())
            if self.resources.get(name, 0) < count
        ]

    def changed_labels(self, before: "NodeOffer") -> list[str]:
        """Describe each label that has gone or has another value."""
        return [
            f"{key}: {value} -> {self.labels.get(key, 'none')}"
            for key, value in sorted(before.labels.items())
            if self.labels.get(key) != value
        ]


async def read_offer(client: Client, node: Node) -> NodeOffer:
    """Return what the node offers now."""
    name = node["metadata"]["name"]
    slices, classes, taint_rules = await asyncio.gather(
        client.list_or_none(RESOURCE_SLICE.path(), {"fieldSelector": f"spec.nodeName={name}"}),
        client.list_or_none(DEVICE_CLASS.path()),
        list_taint_rules(client),
    )
    snapshot = Snapshot({item["metadata"]["name"]: item for item in classes or ()}, {name: node})
    snapshot.add_slices(slices or (), taint_rules)
    return offer_of(snapshot, name)


def offer_of(snapshot: Snapshot, name: str) -> NodeOffer:
    """Return what that node offers through device plugins, and through the snapshot's devices."""
    node = snapshot.nodes[name]
    names = {*gpu_resources(node), *filter(is_gpu_resource, classes_by_resource(snapshot))}
    resources = {resource: resource_count(snapshot, name, resource) for resource in names}
    labels = node["metadata"].get("labels", {})
    return NodeOffer(
        {resource: count for resource, count in sorted(resources.items()) if count},
        # Feature discovery rewrites its timestamp all the time, so that would always count as a change.
        {key: labels[key] for key in labels if is_discovered_label(key) and not key.endswith(".timestamp")},
    )


def resource_count(snapshot: Snapshot, node: str, resource: str) -> int:
    """Return how much of an extended resource the node has in service, if the snapshot has no allocations."""
    class_name = serving_class(snapshot, node, resource)
    if not class_name:
        allocatable = snapshot.nodes[node].get("status", {}).get("allocatable", {})
        return int(parse_amount(allocatable.get(resource, "0")))
    try:
        request = DeviceRequest(NO_CLAIM, resource, resource, class_filter(snapshot, class_name))
        return Search(snapshot, PodRequests(())).max_allocatable(request, node)
    except (CelError, Unsupported):
        return 0  # A class that cannot be evaluated is not counted on.


def serving_class(snapshot: Snapshot, node: str, resource: str) -> str | None:
    """Return the DeviceClass through which DRA serves the resource on that node."""
    if not snapshot.devices.get(node) or is_left_to_device_plugin(snapshot.nodes[node], resource):
        return None
    return classes_by_resource(snapshot).get(resource)


def is_gpu_resource(resource: str) -> bool:
    """Return whether a device plugin or a DeviceClass may offer GPUs under this name."""
    class_resources = (profile.upstream.class_resource for profile in vendor_profiles().values())
    return bool(vendor_of(resource)) or resource in class_resources


def is_discovered_label(key: str) -> bool:
    return any(profile.upstream.is_discovered_label(key) for profile in vendor_profiles().values())
