"""Marks a GPU as unavailable while its NVLink fabric is not up, because CUDA cannot start on it."""

from dataclasses import replace

from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason


def with_fabric_problem(gpu: Gpu) -> Gpu:
    """Return the GPU, marked unavailable if it waits for its fabric.

    The wait is not recorded as a fault: it follows every boot for a moment, and the GPU is not to blame.
    """
    # In MIG mode the driver suspends the registration with the fabric, so the GPU could wait for ever.
    in_mig_mode = gpu.partitioning is not None and gpu.partitioning.enabled
    if not gpu.responsive or not gpu.fabric_obstacle or in_mig_mode:
        return gpu
    message = f"its NVLink fabric is not up: {gpu.fabric_obstacle}; if that lasts, check the fabric manager"
    return replace(gpu, problem=Unavailability(UnavailableReason.FABRIC_NOT_READY, message))
