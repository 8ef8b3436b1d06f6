"""Makes a partition for a claim, and destroys it afterwards."""

from contextlib import suppress

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Change, Gpu
from gpuyard.api.partitions import names
from gpuyard.kubeletplugin.hardware import Hardware
from gpuyard.kubeletplugin.holds import HeldDevice
from gpuyard.kubeletplugin.partitions import forms
from gpuyard.kubeletplugin.state import NodeState


def needed(hardware: Hardware, device: HeldDevice, *, permitted: bool) -> Change:
    """For it to exist. A whole card may first have to leave its partitioned mode."""
    gpu = hardware.conceivable(device.name)
    enabled = bool(gpu.partitioning and gpu.partitioning.enabled)
    if gpu.partition.uuid if gpu.partition else device.admin or not (enabled and gpu.answers):
        return Change()
    if device.admin or not permitted or (gpu.partitions and not gpu.partition):
        why = "does not exist" if gpu.partition else "is partitioned"
        raise GpuyardError(f"{device.name} {why}, and this node does not change that GPU on demand")
    return Change((), None if enabled else True, [gpu.partition]) if gpu.partition else Change(enabled=False)


async def destroy(hardware: Hardware, state: NodeState, card: Gpu, name: str) -> None:
    shape, place = forms.shapes_of(state, hardware.dialect).get(card.address), names.place(name)
    plan = forms.plans(state, hardware.dialect).get(card.address) if shape and not shape.leave else None
    if not place or (plan and any(kept.key == place.key for kept in plan.keep)):  # It is a layout's now.
        return
    card = await hardware.reshape(card.address, Change())
    if doomed := [partition for partition in card.partitions if partition.key == place.key]:
        card = await hardware.reshape(card.address, Change(doomed))
    if (
        (parts := card.partitioning)
        and (parts.enabled or parts.changing)
        and parts.switchable
        and not parts.partitions
    ):
        with suppress(GpuyardError):  # A claim for the whole card will try again.
            await hardware.reshape(card.address, Change(enabled=False))
