"""Reads a Node's device plugin resources, so that the allocator can treat them like DRA devices."""

from typing import Literal

from gpuyard.allocator.device import Device, is_extended_resource, parse_amount
from gpuyard.api.names import DOMAIN
from gpuyard.kube import objects
from gpuyard.kube.scheduling import runs_kubelet_1_34
from gpuyard.vendors.registry import vendor_profiles


def vendor_of(resource: str) -> str | None:
    """Return the vendor whose device plugin may advertise GPUs under this resource name."""
    for vendor, profile in vendor_profiles().items():
        if profile.upstream.is_gpu_resource(resource):
            return vendor
    return None


def gpu_resources(
    node: objects.Node, field: Literal["allocatable", "capacity"] = "allocatable"
) -> dict[str, int]:
    """Return the GPU resources in the Node's status with their counts, including those with a count of 0."""
    return {
        resource: int(parse_amount(quantity))
        for resource, quantity in node.get("status", {}).get(field, {}).items()
        if is_extended_resource(resource) and vendor_of(resource)
    }


def is_left_to_device_plugin(node: objects.Node, resource: str) -> bool:
    """Return whether the scheduler refuses to serve this extended resource through DRA on this node.

    Kubernetes 1.34 refuses for as long as the Node lists the resource, even with a count of 0.
    """
    allocatable = node.get("status", {}).get("allocatable", {}).get(resource)
    return allocatable is not None and (allocatable != "0" or runs_kubelet_1_34(node))


def plugin_device(
    resource: str, node: str, model: str, out_of_service: str | None, *, in_use: bool
) -> Device:
    """Return a device that stands for one unit of a device plugin's resource."""
    body: objects.Device = {"name": resource, "attributes": {f"{DOMAIN}/model": {"string": model}}}
    return Device(resource, node, node, body, withdrawn_reason=out_of_service, claim_count=int(in_use))
