"""Matches the devices that pods were given to the node's GPUs."""

import json
from collections.abc import Collection

from gpuyard.api.json_types import Json
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import names
from gpuyard.kubeletplugin.allocations import PodDevice
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile


def pod_devices(state: NodeState) -> frozenset[PodDevice]:
    """Return the devices that pods have: those that the kubelet lists, and those of ours that it omits."""
    return state.usage.pod_devices | state.unlisted_devices if state.usage else frozenset()


class GpuAttribution:
    """Earlier matches are remembered, because a device may be named by a minor that a failed GPU has lost."""

    def __init__(self, profiles: Collection[VendorProfile]) -> None:
        self.profiles = profiles
        self._last_addresses: dict[PodDevice, str] = {}

    def gpus_in_use(self, state: NodeState) -> list[tuple[PodDevice, Gpu]]:
        """Return each pod's device with its GPU. A device whose name could mean several GPUs is left out."""
        in_use = []
        for profile in self.profiles:
            gpus = state.gpus.get(profile.vendor, ())
            for device in pod_devices(state):
                matches = profile.gpus_allocated_as(device.resource, device.device, gpus)
                if len(matches) != 1:
                    matches = [gpu for gpu in gpus if gpu.address == self._last_addresses.get(device)]
                in_use += [(device, gpu) for gpu in matches]
        if state.usage:
            self._last_addresses = {device: gpu.address for device, gpu in in_use}
        return in_use


def health_readings(state: NodeState, gpu: Gpu, in_use: Collection[tuple[PodDevice, Gpu]]) -> Json:
    """Return the kinds of a whole GPU's faults and warnings, and the pods that its faults affect."""
    affected = {
        device.pod
        for device, used in in_use
        if gpu.address in (used.address, used.parent) and state.health_problems(used, device.device)
    }
    return {
        "faults": list(state.health_problems(gpu)),
        "warnings": list(dict.fromkeys(warning.kind for warning in state.warnings_of(gpu))),
        "affectedPods": sorted(affected),
    }


def devices_annotations(state: NodeState, attribution: GpuAttribution) -> dict[str, str]:
    """Return the value of NVSentinel's annotation `dgxc.nvidia.com/devices` for each pod that has a GPU."""
    managed = [profile for profile in attribution.profiles if profile.vendor in state.config.vendors]
    drivers = {profile.driver for profile in managed}
    ids: set[tuple[str, str, str]] = set()
    for device in pod_devices(state):
        if any(_is_plugin_resource(profile, device.resource) for profile in managed):
            ids.add((device.pod, device.resource, device.device))
    for device, gpu in attribution.gpus_in_use(state):
        if device.resource in drivers:
            # A GPU without a UUID goes by the device's name, which has its PCI address.
            ids.add((device.pod, device.resource, _uuid(device, gpu) or device.device))
    by_pod: dict[str, dict[str, list[str]]] = {}
    for pod, resource, device_id in sorted(ids):
        by_pod.setdefault(pod, {}).setdefault(resource, []).append(device_id)
    return {pod: json.dumps({"devices": devices}, separators=(",", ":")) for pod, devices in by_pod.items()}


def _is_plugin_resource(profile: VendorProfile, resource: str) -> bool:
    upstream = profile.upstream
    return upstream.is_served_resource(resource) or resource in upstream.passthrough_resources


def _uuid(device: PodDevice, gpu: Gpu) -> str | None:
    placement = names.mig_placement(device.device)
    if not placement:
        return gpu.uuid
    return next((partition.uuid for partition in gpu.partitions if partition.key == placement.key), None)
