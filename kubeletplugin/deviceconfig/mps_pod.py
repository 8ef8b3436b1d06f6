"""Gives the pod that runs a claim's MPS daemons that claim's GPUs, so that the pod needs no privilege.

The pod has a claim of its own, which the controller allocates to a device that no slice has. That claim is
prepared with one more entry in the CDI spec of the claim that it serves. It has no entry in the checkpoint,
and no file of its own.
"""

from collections.abc import Sequence

from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.device_config import MPS_DEVICE_PREFIX
from gpuyard.domain.gpu import Gpu
from gpuyard.kubeletplugin.allocations import PreparedClaim
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.resourceclaim import AllocationResult


def served_claim(results: Sequence[AllocationResult]) -> str | None:
    """Return the UID of the claim that is served, if these are the results of an MPS pod's claim."""
    if len(results) == 1 and results[0].device.startswith(MPS_DEVICE_PREFIX):
        return results[0].device.removeprefix(MPS_DEVICE_PREFIX)
    return None


def edits(hardware: VendorHardware, claim: PreparedClaim, gpus: Sequence[Gpu]) -> ContainerEdits | None:
    """Return what the claim's MPS pod gets, or None if the claim does not use MPS."""
    gpus_by_daemon: dict[int, list[Gpu]] = {}
    for device, gpu in zip(claim.devices, gpus, strict=True):
        if device.mps is not None:
            gpus_by_daemon.setdefault(device.mps, []).append(gpu)
    daemons = hardware.backend.mps_daemons
    return daemons.pod_edits(claim.uid, gpus_by_daemon) if daemons and gpus_by_daemon else None
