"""Creates a MIG instance for a claim, and destroys it afterwards."""

from contextlib import suppress

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.partitions import names
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocations import PreparedDevice
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.state import NodeState


def required_change(hardware: VendorHardware, device: PreparedDevice, *, permitted: bool) -> PartitionChange:
    """Return the change that makes the device exist. A whole GPU may first have to leave MIG mode."""
    gpu = hardware.lookup_device(device.name)
    mig_enabled = bool(gpu.partitioning and gpu.partitioning.enabled)
    if gpu.partition:
        if gpu.partition.uuid:
            return PartitionChange()
        if device.admin or not permitted:
            raise _not_on_demand(f"{device.name} does not exist")
        return PartitionChange(enabled=None if mig_enabled else True, create=[gpu.partition])
    if device.admin or not (mig_enabled and gpu.responsive):
        return PartitionChange()
    if gpu.partitions or not permitted:
        raise _not_on_demand(f"{device.name} is partitioned")
    return PartitionChange(enabled=False)


async def destroy(hardware: VendorHardware, state: NodeState, gpu: Gpu, device_name: str) -> None:
    """Destroy the instance, and turn MIG mode off if it was the last one."""
    placement = names.mig_placement(device_name)
    if not placement or _is_kept_by_layout(hardware, state, gpu, placement):
        return
    gpu = await hardware.repartition(gpu.address, PartitionChange())
    if instances := [partition for partition in gpu.partitions if partition.key == placement.key]:
        gpu = await hardware.repartition(gpu.address, PartitionChange(destroy=instances))
    current = gpu.partitioning
    if current and (current.enabled or current.changing) and current.switchable and not current.partitions:
        with suppress(GpuyardError):  # A claim for the whole GPU will try again.
            await hardware.repartition(gpu.address, PartitionChange(enabled=False))


def _is_kept_by_layout(
    hardware: VendorHardware, state: NodeState, gpu: Gpu, placement: names.MigPlacement
) -> bool:
    desired = variants.desired_layouts(state, hardware.profile).get(gpu.address)
    if not desired or desired.keeps_partitions:
        return False
    plan = variants.partition_plans(state, hardware.profile).get(gpu.address)
    return plan is not None and any(partition.key == placement.key for partition in plan.keep)


def _not_on_demand(problem: str) -> GpuyardError:
    return GpuyardError(f"{problem}, and this node does not change that GPU on demand")
