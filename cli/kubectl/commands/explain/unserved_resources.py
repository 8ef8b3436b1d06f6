"""Explains a request for an extended resource that only `dp` mode would serve on the pod's nodes."""

from collections.abc import Collection
from dataclasses import replace

from gpuyard.allocator.device import Device
from gpuyard.allocator.device_plugins import vendor_of
from gpuyard.allocator.diagnosis import Cause, Diagnosis
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.names import DOMAIN, EXTENDED_RESOURCE_ATTRIBUTE
from gpuyard.cli.kubectl.shared.output import join_names
from gpuyard.cli.kubectl.shared.unserved_resources import (
    CURE_INTRODUCTION,
    GATE_IS_OFF,
    dp_mode_command,
    is_gate_off,
)
from gpuyard.kube.objects import GenericObject
from gpuyard.vendors.registry import vendor_profiles

NO_NODE_SERVES = (Cause.MISSING_CLASS, Cause.NO_MATCH, Cause.NODE_SELECTOR)
"""The causes that are found when no node that the pod may use has its resource."""


def with_unserved_resource(
    diagnosis: Diagnosis, snapshot: Snapshot, resources: Collection[str], policy: GenericObject | None
) -> Diagnosis:
    """Say so if DRA has devices that a device plugin would advertise as one of the pod's resources."""
    served = {item.get("spec", {}).get("extendedResourceName") for item in snapshot.classes.values()}
    for resource in sorted(set(resources) - served):
        nodes = {device.node for device in snapshot.all_devices() if _would_be_advertised(device, resource)}
        if not nodes:
            continue
        message = f"The pod asks for {resource}, which DRA does not serve on {join_names(nodes)}"
        labels = [snapshot.nodes[node]["metadata"].get("labels", {}) for node in nodes]
        advice = f"{CURE_INTRODUCTION}\n{dp_mode_command(policy, labels)}"
        if is_gate_off(snapshot.classes.values()):
            message += f", because {GATE_IS_OFF}."
        else:
            message += ", because no DeviceClass stands for it."
        # With a device plugin on other nodes, what keeps the pod off those is worth knowing too.
        if diagnosis.cause is Cause.NODE_SELECTOR:
            message = f"{diagnosis.message} {message}"
        return replace(diagnosis, message=message, advice=advice)
    return diagnosis


def _would_be_advertised(device: Device, resource: str) -> bool:
    vendor = vendor_of(resource)
    if not vendor or device.attribute(f"{DOMAIN}/vendor") != {"string": vendor}:
        return False
    if named := device.attribute(EXTENDED_RESOURCE_ATTRIBUTE):
        return bool(named.get("string") == resource)
    is_whole = device.attribute(f"{DOMAIN}/type") in ({"string": "gpu"}, {"string": "vf"})
    return is_whole and resource in vendor_profiles()[vendor].upstream.gpu_resources
