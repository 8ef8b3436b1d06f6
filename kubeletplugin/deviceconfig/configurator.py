"""Partitions, tunes and rebinds GPUs for claims, and undoes the changes that no claim needs any longer.

Undoing is not tied to unprepare. If it fails there, or the driver is gone, it is retried in the background,
and again before any claim gets a device that the change affects.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol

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
from gpuyard.kubeletplugin.storage.atomic import wait_for_lock
from gpuyard.kubeletplugin.storage.undo_log import DeviceMutation, MutationKind

# This is inside the kubelet's timeout of 45 s.
_LOCK_SECONDS = 30
_MPS_REFUSAL = f"{MPS_NOT_ALLOWED} or start the agent with --allow-mps, or you can use TimeSlicing"
# These name the changed setting in the undo log.
_COMPUTE_MODE = "mode"
_TIME_SLICE = "interval"


class ClaimRecords(Protocol):
    """The part of `PreparedClaims` that the configurator needs."""

    async def refresh(self) -> Collection[PreparedClaim]: ...

    async def reserve(self, claim: PreparedClaim) -> None: ...


class DeviceConfigurator:
    def __init__(self, state_dir: Path, store: StateStore, claims: ClaimRecords) -> None:
        self._lock_path = state_dir / "hardware.lock"
        self._store = store
        self._claims = claims
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[Collection[PreparedClaim]]:
        """Lock the GPUs against our other tasks and a second agent, and yield the prepared claims."""
        async with self._lock:
            try:
                async with asyncio.timeout(_LOCK_SECONDS):
                    descriptor = await wait_for_lock(self._lock_path)
            except TimeoutError:
                raise GpuyardError("another agent is still changing this node's GPUs") from None
            try:
                yield await self._claims.refresh()
            finally:
                os.close(descriptor)

    async def configure(
        self, hardware: VendorHardware, claim: PreparedClaim, requests: Sequence[DeviceRequest]
    ) -> list[Gpu]:
        """Set the claim's devices up, and return them as they then are."""
        if all(request.needs_no_setup for request in requests) and not _overlapping_mutations(
            hardware, claim
        ):
            return [request.gpu for request in requests]
        async with self.exclusive() as prepared:
            if reason := find_conflict(claim, prepared):
                raise GpuyardError(reason)
            earlier = next((other for other in prepared if other.key == claim.key), None)
            # A claim that already has MPS keeps it, through a restart of the kubelet or for a further pod.
            may_have_mps = self._store.state.config.allow_mps or (earlier and _has_mps(earlier))
            if _has_mps(claim) and not may_have_mps:
                raise GpuyardError(_MPS_REFUSAL)
            for mutation in _unused_mutations(hardware, _overlapping_mutations(hardware, claim), prepared):
                await self._undo(hardware, mutation)
            await self._apply(hardware, claim, requests, was_prepared=earlier is not None)
            gpus = list(map(hardware.usable_device, claim.devices))
            await self._claims.reserve(claim)
        await self._start_mps_daemons(hardware, claim, requests, gpus)
        return gpus

    async def undo_unused(self, hardware: VendorHardware) -> list[str]:
        """Undo the changes that no prepared claim needs, and return an error for each that failed."""
        failures = []
        async with self.exclusive() as prepared:
            if hardware.backend.mps_daemons:
                await hardware.backend.mps_daemons.stop_all_except({claim.uid for claim in prepared})
            for mutation in _unused_mutations(hardware, hardware.undo_log.all(), prepared):
                try:
                    await self._undo(hardware, mutation)
                except GpuyardError as error:
                    failures.append(str(error))
        return failures

    async def _apply(
        self,
        hardware: VendorHardware,
        claim: PreparedClaim,
        requests: Sequence[DeviceRequest],
        *,
        was_prepared: bool,
    ) -> None:
        gpus = [request.gpu for request in requests]
        # A reset may have destroyed a GPU's partitions since the last scan, so such a GPU is read again.
        for address in {gpu.address for gpu in gpus if gpu.responsive and (gpu.partition or gpu.problem)}:
            await hardware.repartition(address, PartitionChange())
        changes = [
            self._partition_change(hardware, request, was_prepared=was_prepared) for request in requests
        ]
        if any(changes) or _has_mps(claim) or any(r.gpu_settings or r.device.vfio for r in requests):
            await self._claims.reserve(claim)
        for request, change in zip(requests, changes, strict=True):
            if change:
                await hardware.repartition(request.gpu.address, change)
            if request.gpu_settings:
                setting = _COMPUTE_MODE if request.gpu_settings.exclusive else _TIME_SLICE
                hardware.undo_log.record(DeviceMutation(request.device.name, MutationKind.TUNED, setting))
                await hardware.backend.apply_settings(
                    hardware.usable_device(request.device), request.gpu_settings
                )
            if request.device.vfio:
                await self._bind_to_vfio(hardware, request.device.name)

    def _partition_change(
        self, hardware: VendorHardware, request: DeviceRequest, *, was_prepared: bool
    ) -> PartitionChange:
        whole_gpu = hardware.lookup_device(names.gpu_name_of(request.device.name))
        on_demand = variants.is_on_demand(self._store.state, hardware.profile, whole_gpu)
        # After a reboot, a claim gets its partition back, whoever created that.
        is_restoring = was_prepared and request.gpu.partition is not None
        change = dynamic_mig.required_change(hardware, request.device, permitted=on_demand or is_restoring)
        if change.create and on_demand:
            hardware.undo_log.record(DeviceMutation(request.device.name, MutationKind.MADE))
        return change

    async def _bind_to_vfio(self, hardware: VendorHardware, name: str) -> None:
        gpu = hardware.lookup_device(name)
        if gpu.pci.on_vfio:
            return
        if not self._store.state.config.manage_binding:
            raise GpuyardError(f"{name} is not bound to VFIO, and dra.manageBinding is off")
        # An earlier attempt recorded the GPU's original driver, which the GPU may no longer have.
        if not any(m.device == name and m.kind is MutationKind.REBOUND for m in hardware.undo_log.all()):
            hardware.undo_log.record(DeviceMutation(name, MutationKind.REBOUND, gpu.pci.driver or ""))
        await hardware.bind_to_vfio(gpu.address)

    async def _start_mps_daemons(
        self,
        hardware: VendorHardware,
        claim: PreparedClaim,
        requests: Sequence[DeviceRequest],
        gpus: Sequence[Gpu],
    ) -> None:
        daemons = hardware.backend.mps_daemons
        configs = {request.device.mps: request.config.mps for request in requests}
        for group, config in configs.items():
            if group is None or not (config and daemons):
                continue
            served = [gpu for device, gpu in zip(claim.devices, gpus, strict=True) if device.mps == group]
            try:
                await daemons.start(claim.uid, group, served, config)
            except GpuyardError as error:
                if self._store.state.config.allow_mps:
                    raise
                # An earlier agent may have saved a claim whose MPS pod never came.
                raise GpuyardError(f"{error}; {_MPS_REFUSAL}") from None

    async def _undo(self, hardware: VendorHardware, mutation: DeviceMutation) -> None:
        try:
            if gpu := await hardware.find_on_bus(names.gpu_name_of(mutation.device)):
                await self._undo_on_gpu(hardware, mutation, gpu)
        except GpuyardError as error:
            what = f"{mutation.device} was {mutation.kind} for an earlier claim"
            raise GpuyardError(f"{what}, and that cannot be undone: {error}") from None
        hardware.mark_undone(mutation)

    async def _undo_on_gpu(self, hardware: VendorHardware, mutation: DeviceMutation, gpu: Gpu) -> None:
        if mutation.kind is MutationKind.REBOUND:
            if not gpu.responsive:
                await hardware.rebind_to_host(gpu.address, mutation.detail or None)
        elif gpu.problem and not gpu.responsive:
            raise GpuyardError(gpu.problem.message)
        elif mutation.kind is MutationKind.TUNED:
            is_mode = mutation.detail == _COMPUTE_MODE
            default = GpuSettings(exclusive=False) if is_mode else GpuSettings(time_slice=0)
            await hardware.backend.apply_settings(gpu, default)
        else:
            await dynamic_mig.destroy(hardware, self._store.state, gpu, mutation.device)


def _has_mps(claim: PreparedClaim) -> bool:
    return any(device.mps is not None for device in claim.devices)


def _overlapping_mutations(hardware: VendorHardware, claim: PreparedClaim) -> list[DeviceMutation]:
    return [
        mutation
        for mutation in hardware.undo_log.all()
        if any(names.overlap(mutation.device, name) for name in claim.occupied)
    ]


def _unused_mutations(
    hardware: VendorHardware, mutations: Sequence[DeviceMutation], prepared: Collection[PreparedClaim]
) -> list[DeviceMutation]:
    in_use = {
        name for claim in prepared if claim.driver == hardware.profile.driver for name in claim.occupied
    }
    return [mutation for mutation in mutations if mutation.device not in in_use]
