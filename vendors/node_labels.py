"""All of a node's labels, for the controller and `gpuyard discover` alike."""

from collections.abc import Iterable

from gpuyard.api.modes import MigStrategy
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.labels import common_labels, encode
from gpuyard.vendors.registry import vendor_profiles


def node_labels(
    gpus: Iterable[Gpu], machine: str | None, strategy: MigStrategy | None = None
) -> dict[str, str]:
    """A card counts for as long as it is on the bus, whether or not it works."""
    cards = [gpu for gpu in gpus if gpu.type == "gpu" and gpu.on_bus]
    found = dict(common_labels(cards))
    for vendor, dialect in vendor_profiles().items():
        if own := [gpu for gpu in cards if gpu.vendor == vendor]:
            found |= dialect.node_labels(own, machine, strategy)
    return encode(found)
