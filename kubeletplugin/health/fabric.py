"""Keeps work from a GPU whose NVLink fabric is not up, since CUDA cannot start on it."""

from dataclasses import replace

from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason


def with_fabric_problem(gpu: Gpu) -> Gpu:
    """It is a problem and not a fault: it follows every boot for a moment, and the card is not to blame."""
    # In MIG mode the driver suspends the registration, so such a card could wait for ever.
    if not (gpu.responsive and gpu.fabric_obstacle) or (gpu.partitioning and gpu.partitioning.enabled):
        return gpu
    message = f"its NVLink fabric is not up: {gpu.fabric_obstacle}; if that lasts, check the fabric manager"
    return replace(gpu, problem=Unavailability(UnavailableReason.FABRIC_NOT_READY, message))
