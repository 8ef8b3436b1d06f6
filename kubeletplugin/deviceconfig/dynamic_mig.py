"""Makes a partition for a claim, and destroys it afterwards."""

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
    """For it to exist. A whole card may first have to leave its partitioned mode."""
    gpu = hardware.lookup_device(device.name)
    enabled = bool(gpu.partitioning and gpu.partitioning.enabled)
    if gpu.partition.uuid if gpu.partition else device.admin or not (enabled and gpu.responsive):
        return PartitionChange()
    if device.admin or not permitted or (gpu.partitions and not gpu.partition):
        why = "does not exist" if gpu.partition else "is partitioned"
        raise GpuyardError(f"{device.name} {why}, and this node does not change that GPU on demand")
    return (
        PartitionChange((), None if enabled else True, [gpu.partition])
        if gpu.partition
        else PartitionChange(enabled=False)
    )


async def destroy(hardware: VendorHardware, state: NodeState, card: Gpu, name: str) -> None:
    shape, place = (
        variants.desired_layouts(state, hardware.profile).get(card.address),
        names.mig_placement(name),
    )
    plan = (
        variants.partition_plans(state, hardware.profile).get(card.address)
        if shape and not shape.keeps_partitions
        else None
    )
    if not place or (plan and any(kept.key == place.key for kept in plan.keep)):  # It is a layout's now.
        return
    card = await hardware.repartition(card.address, PartitionChange())
    if doomed := [partition for partition in card.partitions if partition.key == place.key]:
        card = await hardware.repartition(card.address, PartitionChange(doomed))
    if (
        (parts := card.partitioning)
        and (parts.enabled or parts.changing)
        and parts.switchable
        and not parts.partitions
    ):
        with suppress(GpuyardError):  # A claim for the whole card will try again.
            await hardware.repartition(card.address, PartitionChange(enabled=False))
