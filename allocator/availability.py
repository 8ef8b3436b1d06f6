"""Counts the devices of a class that are free, in use and out of service, for each GPU model."""

from dataclasses import dataclass

from gpuyard.allocator.device import Device, is_extended_resource
from gpuyard.allocator.requests import (
    NO_CLAIM,
    DeviceFilter,
    DeviceRequest,
    PodRequests,
    class_filter,
    classes_by_resource,
    resource_filter,
)
from gpuyard.allocator.search import MAX_DEVICES_PER_CLAIM, Search
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.names import DOMAIN
from gpuyard.kube.objects import Node
from gpuyard.vendors.registry import vendor_profiles

# Kubernetes and gpuyard set these taints while a node is out of service. Other taints reserve a node for
# certain pods, so its GPUs still count as free.
_OUT_OF_SERVICE_TAINT_PREFIXES = ("node.kubernetes.io/", f"{DOMAIN}/")


@dataclass
class Availability:
    model: str
    free: int = 0
    """Where devices overlap, as a GPU's partitions do, this counts those that can be allocated together."""
    in_use: int = 0
    out_of_service: int = 0
    largest_request: int = 0
    """The most devices that one pod could get now."""
    largest_request_node: str | None = None


def availability_by_model(snapshot: Snapshot, class_name: str) -> list[Availability]:
    """`class_name` is a DeviceClass or an extended resource."""
    search = Search(snapshot, PodRequests(()))
    whole_class = DeviceRequest(NO_CLAIM, class_name, class_name, _gpu_filter(snapshot, class_name))
    totals: dict[str, Availability] = {}
    for node_name, node in snapshot.nodes.items():
        by_model: dict[str, set[Device]] = {}
        for candidate in search.candidates(whole_class, node_name):
            by_model.setdefault(candidate.device.model, set()).add(candidate.device)
        for model, devices in by_model.items():
            total = totals.setdefault(model, Availability(model))
            for device in devices:
                if device.out_of_service_reason(()):
                    total.out_of_service += 1
                else:
                    total.in_use += device.claim_count
            one_model = DeviceRequest(NO_CLAIM, class_name, class_name, devices.__contains__)
            free = search.max_allocatable(one_model, node_name)
            if _is_out_of_service(node):
                total.out_of_service += free
                continue
            total.free += free
            needs_no_claim = all(device.is_from_device_plugin for device in devices)
            largest = free if needs_no_claim else min(free, MAX_DEVICES_PER_CLAIM)
            if largest > total.largest_request:
                total.largest_request = largest
                total.largest_request_node = node_name
    return [totals[model] for model in sorted(totals)]


def _gpu_filter(snapshot: Snapshot, class_name: str) -> DeviceFilter:
    if is_extended_resource(class_name):
        through_dra = resource_filter(snapshot, class_name, classes_by_resource(snapshot).get(class_name))
        return lambda device: device.driver == class_name or through_dra(device)
    gpu_drivers = {profile.driver for profile in vendor_profiles().values()}
    in_class = class_filter(snapshot, class_name)
    return lambda device: device.driver in gpu_drivers and in_class(device)


def _is_out_of_service(node: Node) -> bool:
    taints = node["spec"].get("taints", ())
    is_tainted = any(taint["key"].startswith(_OUT_OF_SERVICE_TAINT_PREFIXES) for taint in taints)
    return is_tainted or bool(node["spec"].get("unschedulable"))
