"""Which pod has which GPU, from the node's state."""

import json
from collections.abc import Collection

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import names
from gpuyard.kubeletplugin.allocations import PodDevice
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile


def pod_devices(state: NodeState) -> frozenset[PodDevice]:
    return state.usage.pod_devices | state.unlisted_devices if state.usage else frozenset()


class GpuAttribution:
    """It remembers, since a device's name may be a minor number, which a failed GPU no longer shows."""

    def __init__(self, dialects: Collection[VendorProfile]) -> None:
        self.dialects = dialects
        self._slots: dict[PodDevice, str] = {}

    def gpus_in_use(self, state: NodeState) -> list[tuple[PodDevice, Gpu]]:
        """A device whose name could mean several GPUs is left out."""
        found = []
        for dialect in self.dialects:
            own = state.gpus.get(dialect.vendor, ())
            for use in pod_devices(state):
                if len(gpus := dialect.gpus_allocated_as(use.resource, use.device, own)) != 1:
                    gpus = [gpu for gpu in own if gpu.address == self._slots.get(use)]
                found += [(use, gpu) for gpu in gpus]
        if state.usage:
            self._slots = {use: gpu.address for use, gpu in found}
        return found


def devices_annotations(state: NodeState, attribution: GpuAttribution) -> dict[str, str]:
    """The value of `dgxc.nvidia.com/devices`, by pod."""
    managed = [d for d in attribution.dialects if d.vendor in state.config.vendors]
    resources = {
        name for d in managed for name in (*d.upstream.gpu_resources, *d.upstream.passthrough_resources)
    }

    def is_partition(resource: str) -> bool:
        return any(dialect.upstream.is_partition_resource(resource) for dialect in managed)

    def uuid(use: PodDevice, gpu: Gpu) -> str | None:
        place = names.mig_placement(use.device)
        return next((p.uuid for p in gpu.partitions if p.key == place.key), None) if place else gpu.uuid

    drivers = {dialect.driver for dialect in managed}
    named = [
        (use, use.device)
        for use in pod_devices(state)
        if use.resource in resources or is_partition(use.resource)
    ]
    # A GPU with no UUID goes by the device's name, which has its PCI address.
    named += [
        (use, uuid(use, gpu) or use.device)
        for use, gpu in attribution.gpus_in_use(state)
        if use.resource in drivers
    ]
    devices: dict[str, dict[str, list[str]]] = {}
    for pod, resource, id_ in sorted({(use.pod, use.resource, id_) for use, id_ in named}):
        devices.setdefault(pod, {}).setdefault(resource, []).append(id_)
    return {pod: json.dumps({"devices": own}, separators=(",", ":")) for pod, own in devices.items()}
