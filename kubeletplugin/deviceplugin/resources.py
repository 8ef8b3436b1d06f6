"""Lists one vendor's extended resources and their devices, from the node's state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps

from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.plugin_config import PluginConfig
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import (
    allocatable_devices,
    allowed_gpus,
    mode_switch_blocker,
    plugin_device,
)
from gpuyard.kubeletplugin.allocatable.plugin_config import resource_rules
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

EVERY_GPU = "all"
"""The ID of a monitoring resource's one device."""


@dataclass(frozen=True)
class PluginDevice:
    cdi_name: str
    gpus: Sequence[Gpu]
    is_monitoring: bool
    """Whether this is a monitoring resource's device, which gives access to its GPUs but occupies none."""
    allocatable: bool
    has_warnings: bool = False
    shared_by: PluginConfig | None = None
    """The node's device plugin config, if that is what makes this device a replica."""


PluginDevices = Mapping[str, PluginDevice]
"""A resource's devices, by ID."""

_Listing = Callable[[NodeState, VendorProfile], Mapping[str, PluginDevices]]


def _once_for_each_state(listing: _Listing) -> _Listing:
    """The plugin asks again every few seconds, and a time-sliced node may have thousands of replicas."""
    last: dict[VendorProfile, tuple[NodeState, Mapping[str, PluginDevices]]] = {}

    @wraps(listing)
    def cached(state: NodeState, profile: VendorProfile) -> Mapping[str, PluginDevices]:
        if profile not in last or last[profile][0] != state:
            last[profile] = state, listing(state, profile)
        return last[profile][1]

    return cached


@_once_for_each_state
def all_resources(state: NodeState, profile: VendorProfile) -> Mapping[str, PluginDevices]:
    """Return all resources, in any mode, since a pod from before a change of mode needs its CDI name."""
    return {**_gpu_resources(state, profile), **_monitoring_resources(state, profile)}


@_once_for_each_state
def advertised_resources(state: NodeState, profile: VendorProfile) -> Mapping[str, PluginDevices]:
    """Return what the kubelet is told. A GPU that exists but is not allocatable is listed as unhealthy."""
    if (
        not state.is_leader
        or state.mode_of(profile.vendor) is not Mode.DP
        or allocatable_devices(state, profile, Mode.DP) is None
        or mode_switch_blocker(state, profile)
    ):
        return {}

    def is_listed(device: PluginDevice) -> bool:
        if device.is_monitoring:
            return state.config.resource_monitoring
        return state.allows(device.gpus[0]) and plugin_device(state, profile, device.gpus[0]) is not None

    advertised: dict[str, PluginDevices] = {}
    for resource, devices in all_resources(state, profile).items():
        if listed := {id_: device for id_, device in devices.items() if is_listed(device)}:
            advertised[resource] = listed
    return advertised


def _gpu_resources(state: NodeState, profile: VendorProfile) -> Mapping[str, PluginDevices]:
    allocatable_names = set(map(profile.device_name, allocatable_devices(state, profile, Mode.DP) or ()))
    layouts = variants.desired_layouts(state, profile)
    devices: list[Gpu] = []
    for gpu in state.gpus.get(profile.vendor, ()):
        devices += variants.existing_devices(gpu) if gpu.partitions else [gpu]
    resources: dict[str, dict[str, PluginDevice]] = {}
    for device in devices:
        # The CDI name follows the ID that the kubelet knows, which may be in another slot after a reboot.
        unshared = profile.plugin_device(device)
        sharing = variants.sharing_of(state, profile, device, layouts.get(device.parent or device.address))
        config = resource_rules(state, profile).config if sharing and sharing.by_plugin_config else None
        for share in variants.shared_devices(device, sharing):
            served = plugin_device(state, profile, share)
            # A device that the MIG strategy leaves out still needs its CDI name, for a pod that has it.
            resource_and_id = served or profile.plugin_device(share)
            if resource_and_id and unshared:
                resource, id_ = resource_and_id
                resources.setdefault(resource, {})[id_] = PluginDevice(
                    cdi_name=unshared[1],
                    gpus=[share],
                    is_monitoring=False,
                    allocatable=bool(served) and profile.device_name(share) in allocatable_names,
                    has_warnings=bool(state.warnings_of(share)),
                    shared_by=config,
                )
    return resources


def _monitoring_resources(state: NodeState, profile: VendorProfile) -> Mapping[str, PluginDevices]:
    gpus_by_resource: dict[str, list[Gpu]] = {}
    for gpu in allowed_gpus(state, profile):
        if not gpu.problem:
            for resource in profile.monitoring_resources(gpu):
                gpus_by_resource.setdefault(resource, []).append(gpu)
    return {
        resource: {
            EVERY_GPU: PluginDevice(resource.partition("/")[2], gpus, is_monitoring=True, allocatable=True)
        }
        for resource, gpus in gpus_by_resource.items()
    }
