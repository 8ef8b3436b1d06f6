"""Which pod has which GPU, from the node's state."""

import json
from collections.abc import Collection

from gpuyard.api.gpu import Gpu
from gpuyard.api.partitions import names
from gpuyard.kubeletplugin.holds import Use
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.dialect import Dialect


def uses(state: NodeState) -> frozenset[Use]:
    return state.usage.uses | state.unlisted if state.usage else frozenset()


class Attribution:
    """It remembers, since a device's name may be a minor number, which a failed GPU no longer shows."""

    def __init__(self, dialects: Collection[Dialect]) -> None:
        self.dialects = dialects
        self._slots: dict[Use, str] = {}

    def held(self, state: NodeState) -> list[tuple[Use, Gpu]]:
        """A device whose name could mean several GPUs is left out."""
        found = []
        for dialect in self.dialects:
            own = state.gpus.get(dialect.vendor, ())
            for use in uses(state):
                if len(gpus := dialect.held_by(use.resource, use.device, own)) != 1:
                    gpus = [gpu for gpu in own if gpu.address == self._slots.get(use)]
                found += [(use, gpu) for gpu in gpus]
        if state.usage:
            self._slots = {use: gpu.address for use, gpu in found}
        return found


def annotations(state: NodeState, attribution: Attribution) -> dict[str, str]:
    """The value of `dgxc.nvidia.com/devices`, by pod."""
    managed = [d for d in attribution.dialects if d.vendor in state.rules.vendors]
    resources = {name for d in managed for name in (*d.stack.resources, *d.stack.passthrough_resources)}

    def is_partition(resource: str) -> bool:
        return any(dialect.stack.is_partition_resource(resource) for dialect in managed)

    def uuid(use: Use, gpu: Gpu) -> str | None:
        place = names.place(use.device)
        return next((p.uuid for p in gpu.partitions if p.key == place.key), None) if place else gpu.uuid

    drivers = {dialect.driver for dialect in managed}
    named = [
        (use, use.device) for use in uses(state) if use.resource in resources or is_partition(use.resource)
    ]
    # A GPU with no UUID goes by the device's name, which has its PCI address.
    named += [
        (use, uuid(use, gpu) or use.device) for use, gpu in attribution.held(state) if use.resource in drivers
    ]
    devices: dict[str, dict[str, list[str]]] = {}
    for pod, resource, id_ in sorted({(use.pod, use.resource, id_) for use, id_ in named}):
        devices.setdefault(pod, {}).setdefault(resource, []).append(id_)
    return {pod: json.dumps({"devices": own}, separators=(",", ":")) for pod, own in devices.items()}
