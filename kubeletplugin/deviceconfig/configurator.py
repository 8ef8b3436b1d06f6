"""Partitions, tunes and rebinds GPUs for claims, and undoes whatever no claim holds any longer.

Undoing is not tied to unprepare. What fails there, or has no driver to be done with, is tried again in the
background, and before any claim gets a device that it touches.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.device_config import MPS_NOT_ALLOWED, GpuSettings
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.partitions import names
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocations import PreparedClaim, find_conflict
from gpuyard.kubeletplugin.deviceconfig import dynamic_mig
from gpuyard.kubeletplugin.deviceconfig.request import DeviceRequest
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.kubeletplugin.storage.atomic import try_lock
from gpuyard.kubeletplugin.storage.undo_log import DeviceMutation, MutationKind

# Inside the kubelet's 45 s.
_LOCK_SECONDS = 30
_MPS_REFUSAL = f"{MPS_NOT_ALLOWED}, which gives the agent --allow-mps, or you can use TimeSlicing"
_MODE, _INTERVAL = "mode", "interval"


class DeviceConfigurator:
    """`holds` reads the checkpoint, and `reserve` saves a hold or raises."""

    def __init__(
        self,
        state_dir: Path,
        node: StateStore,
        holds: Callable[[], Awaitable[Collection[PreparedClaim]]],
        reserve: Callable[[PreparedClaim], Awaitable[None]],
    ) -> None:
        self._path = state_dir / "hardware.lock"
        self._node = node
        self._holds = holds
        self._reserve = reserve
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Among this agent's calls, and against a second agent."""
        async with self._turn:
            try:
                async with asyncio.timeout(_LOCK_SECONDS):
                    while (lock := try_lock(self._path)) is None:  # noqa: ASYNC110
                        await asyncio.sleep(0.01)
            except TimeoutError:
                raise GpuyardError("another agent is still changing this node's GPUs") from None
            try:
                yield
            finally:
                os.close(lock)

    async def configure(
        self, hardware: VendorHardware, hold: PreparedClaim, wishes: Sequence[DeviceRequest]
    ) -> list[Gpu]:
        """The hold's devices as they then are."""
        if all(wish.needs_no_setup for wish in wishes) and not _overlapping_mutations(hardware, hold):
            return [wish.gpu for wish in wishes]
        async with self.exclusive():
            holds = await self._holds()
            if reason := find_conflict(hold, holds):
                raise GpuyardError(reason)
            # A claim that already has MPS keeps it, through a restart of the kubelet or a further pod.
            is_granted = any(other.key == hold.key and _has_mps(other) for other in holds)
            if _has_mps(hold) and not (is_granted or self._node.state.config.allow_mps):
                raise GpuyardError(_MPS_REFUSAL)
            for alteration in _unused_mutations(hardware, _overlapping_mutations(hardware, hold), holds):
                await self._undo(hardware, alteration)
            await self._apply(hardware, hold, wishes, again=any(other.key == hold.key for other in holds))
            gpus = list(map(hardware.usable_device, hold.devices))
            await self._reserve(hold)
        for group, mps in {wish.device.mps: wish.config.mps for wish in wishes}.items():
            if group is not None and mps and hardware.backend.mps_daemons:
                served = [gpu for device, gpu in zip(hold.devices, gpus, strict=True) if device.mps == group]
                try:
                    await hardware.backend.mps_daemons.start(hold.uid, group, served, mps)
                except GpuyardError as error:
                    if self._node.state.config.allow_mps:
                        raise
                    # An earlier agent may have saved the hold of a claim that never got its pod.
                    raise GpuyardError(f"{error}; {_MPS_REFUSAL}") from None
        return gpus

    async def undo_unused(self, hardware: VendorHardware) -> list[str]:
        """Returns what could not be undone."""
        failures = []
        async with self.exclusive():
            holds = await self._holds()
            if hardware.backend.mps_daemons:
                await hardware.backend.mps_daemons.stop_all_except({hold.uid for hold in holds})
            for alteration in _unused_mutations(hardware, hardware.undo_log.all(), holds):
                try:
                    await self._undo(hardware, alteration)
                except GpuyardError as error:
                    failures.append(str(error))
        return failures

    async def _apply(
        self, hardware: VendorHardware, hold: PreparedClaim, wishes: Sequence[DeviceRequest], *, again: bool
    ) -> None:
        for address in {
            w.gpu.address for w in wishes if w.gpu.responsive and (w.gpu.partition or w.gpu.problem)
        }:
            await hardware.repartition(
                address, PartitionChange()
            )  # A reset may have taken them since the last scan.
        changes = [self._partition_change(hardware, wish, again=again) for wish in wishes]
        if any(changes) or any(w.tuning or w.device.vfio or w.device.mps is not None for w in wishes):
            await self._reserve(hold)
        for wish, change in zip(wishes, changes, strict=True):
            if change:
                await hardware.repartition(wish.gpu.address, change)
            if wish.tuning:
                hardware.undo_log.record(
                    DeviceMutation(
                        wish.device.name, MutationKind.TUNED, _MODE if wish.tuning.exclusive else _INTERVAL
                    )
                )
                await hardware.backend.apply_settings(hardware.usable_device(wish.device), wish.tuning)
            if wish.device.vfio and not (gpu := hardware.lookup_device(wish.device.name)).pci.on_vfio:
                if not self._node.state.config.manage_binding:
                    raise GpuyardError(
                        f"{wish.device.name} is not bound to VFIO, and dra.manageBinding is off"
                    )
                if all(
                    own[:2] != (wish.device.name, MutationKind.REBOUND) for own in hardware.undo_log.all()
                ):
                    hardware.undo_log.record(
                        DeviceMutation(wish.device.name, MutationKind.REBOUND, gpu.pci.driver or "")
                    )
                await hardware.bind_to_vfio(gpu.address)

    def _partition_change(
        self, hardware: VendorHardware, wish: DeviceRequest, *, again: bool
    ) -> PartitionChange:
        card = hardware.lookup_device(names.gpu_name_of(wish.device.name))
        on_demand = variants.is_on_demand(self._node.state, hardware.profile, card)
        # After a reboot, a claim gets back what it had, whoever made that.
        change = dynamic_mig.required_change(
            hardware, wish.device, permitted=on_demand or (again and bool(wish.gpu.partition))
        )
        if change.create and on_demand:
            hardware.undo_log.record(DeviceMutation(wish.device.name, MutationKind.MADE))
        return change

    async def _undo(self, hardware: VendorHardware, alteration: DeviceMutation) -> None:
        try:
            if card := await hardware.find_on_bus(names.gpu_name_of(alteration.device)):
                if alteration.kind is MutationKind.REBOUND:
                    if not card.responsive:
                        await hardware.rebind_to_host(card.address, alteration.detail or None)
                elif card.problem and not card.responsive:
                    raise GpuyardError(card.problem.message)
                elif alteration.kind is MutationKind.TUNED:
                    await hardware.backend.apply_settings(
                        card,
                        GpuSettings(exclusive=False)
                        if alteration.detail == _MODE
                        else GpuSettings(time_slice=0),
                    )
                else:
                    await dynamic_mig.destroy(hardware, self._node.state, card, alteration.device)
        except GpuyardError as error:
            why = f"{alteration.device} was {alteration.kind} for an earlier claim, and that cannot be undone"
            raise GpuyardError(f"{why}: {error}") from None
        hardware.mark_undone(alteration)


def _has_mps(hold: PreparedClaim) -> bool:
    return any(device.mps is not None for device in hold.devices)


def _overlapping_mutations(hardware: VendorHardware, hold: PreparedClaim) -> list[DeviceMutation]:
    noted = hardware.undo_log.all()
    return [own for own in noted if any(names.overlap(own.device, name) for name in hold.occupied)]


def _unused_mutations(
    hardware: VendorHardware, noted: Sequence[DeviceMutation], holds: Collection[PreparedClaim]
) -> list[DeviceMutation]:
    held = {name for hold in holds if hold.driver == hardware.profile.driver for name in hold.occupied}
    return [own for own in noted if own.device not in held]
