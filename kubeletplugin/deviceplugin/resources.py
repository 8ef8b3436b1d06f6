"""One vendor's extended resources, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuyard.api.gpu import Gpu
from gpuyard.api.modes import Mode
from gpuyard.kubeletplugin.offers import allowed_gpus, obstacle, offer, plugin_device
from gpuyard.kubeletplugin.partitions import forms
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.dialect import Dialect

EVERY_GPU = "all"
"""The ID of a monitoring resource's one device."""


@dataclass(frozen=True)
class Device:
    cdi_name: str
    gpus: Sequence[Gpu]
    monitor: bool
    """It occupies none of its GPUs."""
    on_offer: bool


Devices = Mapping[str, Device]
"""By ID."""


def resources(state: NodeState, dialect: Dialect) -> dict[str, Devices]:
    """All that the node has, in any mode: a pod from before a change of mode still needs its CDI name."""
    offered = set(map(dialect.device_name, offer(state, dialect, Mode.DP) or ()))
    found: dict[str, dict[str, Device]] = {}
    watched: dict[str, list[Gpu]] = {}
    cards, shapes = state.gpus.get(dialect.vendor, ()), forms.shapes_of(state, dialect)
    for gpu in (gpu for card in cards for gpu in (forms.existing(card) if card.partitions else [card])):
        for share in forms.shares(gpu, shapes.get(gpu.parent or gpu.address)):
            # One that the strategy leaves out still needs its CDI name, for a pod that has it.
            served = plugin_device(state, dialect, share)
            # By ID and not by slot, as the kubelet counts: after a reboot an ID may mean another slot.
            if (named := served or dialect.plugin_device(share)) and (plain := dialect.plugin_device(gpu)):
                on_offer = bool(served) and dialect.device_name(share) in offered
                found.setdefault(named[0], {})[named[1]] = Device(plain[1], [share], False, on_offer)
    for gpu in allowed_gpus(state, dialect):
        for resource in () if gpu.problem else dialect.monitoring_resources(gpu):
            watched.setdefault(resource, []).append(gpu)
    for resource, gpus in watched.items():
        found[resource] = {EVERY_GPU: Device(resource.partition("/")[2], gpus, True, True)}
    return dict(found)


def advertised(state: NodeState, dialect: Dialect) -> dict[str, Devices]:
    """What the kubelet is told of. A GPU that is there but not on offer is listed as unhealthy."""
    if (
        not state.leading
        or state.mode_of(dialect.vendor) is not Mode.DP
        or offer(state, dialect, Mode.DP) is None
        or obstacle(state, dialect)
    ):
        return {}

    def listed(device: Device) -> bool:
        if device.monitor:
            return state.rules.monitoring
        return state.allows(device.gpus[0]) and plugin_device(state, dialect, device.gpus[0]) is not None

    found = {
        resource: {id_: device for id_, device in devices.items() if listed(device)}
        for resource, devices in resources(state, dialect).items()
    }
    return {resource: devices for resource, devices in found.items() if devices}
