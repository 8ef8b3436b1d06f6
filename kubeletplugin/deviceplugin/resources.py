"""One vendor's extended resources, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuyard.api.gpu import Gpu
from gpuyard.api.modes import Mode
from gpuyard.kubeletplugin.offers import allowed_gpus, obstacle, offer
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
    offered = offer(state, dialect, Mode.DP) or ()
    found: dict[str, dict[str, Device]] = {}
    watched: dict[str, list[Gpu]] = {}
    for gpu in state.gpus.get(dialect.vendor, ()):
        if named := dialect.plugin_device(gpu):
            # By ID and not by slot, as the kubelet counts: after a reboot an ID may mean another slot.
            found.setdefault(named[0], {})[named[1]] = Device(named[1], [gpu], False, gpu in offered)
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
        return state.rules.monitoring if device.monitor else state.rules.allows(device.gpus[0])

    found = {
        resource: {id_: device for id_, device in devices.items() if listed(device)}
        for resource, devices in resources(state, dialect).items()
    }
    return {resource: devices for resource, devices in found.items() if devices}
