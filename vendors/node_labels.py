"""Computes all GPU labels of a node, for both the controller and `gpuyard discover`."""

from collections.abc import Iterable

from gpuyard.api.modes import MigStrategy
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.labels import common_labels, encode
from gpuyard.vendors.registry import vendor_profiles


def node_labels(
    gpus: Iterable[Gpu], machine: str | None, strategy: MigStrategy | None = None
) -> dict[str, str]:
    """Return the neutral labels and each vendor's. A GPU counts while it is on the bus, even if broken."""
    physical = [gpu for gpu in gpus if gpu.type == "gpu" and gpu.on_bus]
    labels = dict(common_labels(physical))
    for vendor, profile in vendor_profiles().items():
        if of_vendor := [gpu for gpu in physical if gpu.vendor == vendor]:
            labels |= profile.node_labels(of_vendor, machine, strategy)
    return encode(labels)
