"""Gives the pod of a claim's MPS daemons that claim's GPUs, so that the pod needs no privilege.

The pod has a claim of its own, which the controller allocates to a device that no slice has. It is prepared
with one more entry in the CDI spec of the claim that it serves, and so has no hold and no file of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.device_config import MPS_DEVICE_PREFIX
from gpuyard.domain.gpu import Gpu
from gpuyard.kubeletplugin.allocations import PreparedClaim
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.resourceclaim import AllocationResult


@runtime_checkable
class PodMultiplexer(Protocol):
    """A multiplexer whose daemons get their devices and folders from the container runtime."""

    def pod_edits(self, claim: str, groups: Mapping[int, Sequence[Gpu]]) -> ContainerEdits: ...

    async def wait_for_orders(self, claim: str) -> None:
        """Returns once the claim's devices are ready for its daemons, or raises."""


def multiplexer_of(hardware: VendorHardware) -> PodMultiplexer | None:
    multiplexer = hardware.backend.mps_daemons
    return multiplexer if isinstance(multiplexer, PodMultiplexer) else None


def served_claim(results: Sequence[AllocationResult]) -> str | None:
    """Returns the UID of the claim that is served, if these are the results of an MPS pod's claim."""
    match results:
        case [AllocationResult(device=device)] if device.startswith(MPS_DEVICE_PREFIX):
            return device.removeprefix(MPS_DEVICE_PREFIX)
    return None


def edits(hardware: VendorHardware, hold: PreparedClaim, gpus: Sequence[Gpu]) -> ContainerEdits | None:
    groups: dict[int, list[Gpu]] = {}
    for device, gpu in zip(hold.devices, gpus, strict=True):
        if device.mps is not None:
            groups.setdefault(device.mps, []).append(gpu)
    multiplexer = multiplexer_of(hardware) if groups else None
    return multiplexer.pod_edits(hold.uid, groups) if multiplexer else None
