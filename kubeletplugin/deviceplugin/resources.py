"""One vendor's extended resources, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import (
    allocatable_devices,
    allowed_gpus,
    mode_switch_blocker,
    plugin_device,
)
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile

EVERY_GPU = "all"
"""The ID of a monitoring resource's one device."""


@dataclass(frozen=True)
class PluginDevice:
    cdi_name: str
    gpus: Sequence[Gpu]
    is_monitoring: bool
    """It occupies none of its GPUs."""
    allocatable: bool


PluginDevices = Mapping[str, PluginDevice]
"""By ID."""


def all_resources(state: NodeState, dialect: VendorProfile) -> dict[str, PluginDevices]:
    """All that the node has, in any mode: a pod from before a change of mode still needs its CDI name."""
    offered = set(map(dialect.device_name, allocatable_devices(state, dialect, Mode.DP) or ()))
    found: dict[str, dict[str, PluginDevice]] = {}
    watched: dict[str, list[Gpu]] = {}
    cards, shapes = state.gpus.get(dialect.vendor, ()), variants.desired_layouts(state, dialect)
    for gpu in (
        gpu for card in cards for gpu in (variants.existing_devices(card) if card.partitions else [card])
    ):
        for share in variants.shared_devices(gpu, shapes.get(gpu.parent or gpu.address)):
            # One that the strategy leaves out still needs its CDI name, for a pod that has it.
            served = plugin_device(state, dialect, share)
            # By ID and not by slot, as the kubelet counts: after a reboot an ID may mean another slot.
            if (named := served or dialect.plugin_device(share)) and (plain := dialect.plugin_device(gpu)):
                on_offer = bool(served) and dialect.device_name(share) in offered
                found.setdefault(named[0], {})[named[1]] = PluginDevice(plain[1], [share], False, on_offer)
    for gpu in allowed_gpus(state, dialect):
        for resource in () if gpu.problem else dialect.monitoring_resources(gpu):
            watched.setdefault(resource, []).append(gpu)
    for resource, gpus in watched.items():
        found[resource] = {EVERY_GPU: PluginDevice(resource.partition("/")[2], gpus, True, True)}
    return dict(found)


def advertised_resources(state: NodeState, dialect: VendorProfile) -> dict[str, PluginDevices]:
    """What the kubelet is told of. A GPU that is there but not on offer is listed as unhealthy."""
    if (
        not state.is_leader
        or state.mode_of(dialect.vendor) is not Mode.DP
        or allocatable_devices(state, dialect, Mode.DP) is None
        or mode_switch_blocker(state, dialect)
    ):
        return {}

    def listed(device: PluginDevice) -> bool:
        if device.is_monitoring:
            return state.config.resource_monitoring
        return state.allows(device.gpus[0]) and plugin_device(state, dialect, device.gpus[0]) is not None

    found = {
        resource: {id_: device for id_, device in devices.items() if listed(device)}
        for resource, devices in all_resources(state, dialect).items()
    }
    return {resource: devices for resource, devices in found.items() if devices}
