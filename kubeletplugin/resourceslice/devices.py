"""Lists the devices for a node's ResourceSlices, each with the extended resource that reaches it."""

from collections.abc import Sequence

from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.kubeletplugin.allocatable.devices import allocatable_devices, plugin_device
from gpuyard.kubeletplugin.allocatable.plugin_config import resource_rules
from gpuyard.kubeletplugin.allocatable.variants import SliceFeatures
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.extended_resources import with_extended_resource
from gpuyard.vendors.profile import VendorProfile


def slice_devices(state: NodeState, profile: VendorProfile, features: SliceFeatures) -> Sequence[Gpu] | None:
    """Return the devices, including unhealthy and cordoned ones, or None until the state has been read."""
    devices = allocatable_devices(state, profile, Mode.DRA, features, tainted=True)
    if not devices:
        return devices
    named = []
    for device in devices:
        resource_and_id = plugin_device(state, profile, device)
        resource = resource_and_id[0] if resource_and_id else None
        named.append(with_extended_resource(profile, device, resource))
    config = resource_rules(state, profile).config
    if config and not config.packs:
        named.sort(key=_round_robin)
    return named


def _round_robin(device: Gpu) -> int:
    """The scheduler takes the first free device, and pods should fill the GPUs evenly, as in `dp` mode."""
    return (device.replica or 0) if device.sharing and device.sharing.by_plugin_config else 0
