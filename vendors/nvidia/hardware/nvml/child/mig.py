"""Lists, creates and destroys MIG instances through NVML."""

import ctypes
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pynvml

from gpuyard.domain.partitioning import PartitionProfile
from gpuyard.vendors.nvidia.hardware.nvml.child.queries import BROKEN, optional
from gpuyard.vendors.nvidia.profile.readings import MigInstance

_MAX_INSTANCES = 16
_COMPUTE_PROFILES = 9
# The devices are walked this often anyway, because the IDs do not show a compute instance that was replaced
# by hand with one of another size.
_WALK_SECONDS = 300


class MigError(Exception):
    """The driver did not make a change, although none of its calls failed."""


class Walk(NamedTuple):
    instances: tuple[MigInstance, ...] = ()
    handles: Mapping[int, object] = {}
    """A MIG device of each GPU instance, by the instance's ID. An instance's devices share its memory."""


class InstanceCache:
    """Walking the MIG devices of a busy GPU can take 10 s, so a scan does it only when the IDs change."""

    def __init__(self) -> None:
        self._last: tuple[float, object, Walk] = 0.0, None, Walk()

    def get(self, handle: object, profiles: Sequence[PartitionProfile], *, walking: bool) -> Walk:
        slices = {profile.id: profile.slices for profile in profiles}
        ids = [
            (info.id, info.profileId, info.placement.start, _compute_ids(instance, slices[info.profileId]))
            for instance, info in _gpu_instances(handle, slices)
        ]
        expires, ids_before, found = self._last
        if walking or ids != ids_before or time.monotonic() > expires:
            found = _walk(handle, slices) if ids else Walk()
            self._last = time.monotonic() + _WALK_SECONDS, ids, found
        return found


def _walk(handle: object, profile_ids: Collection[int]) -> Walk:
    """List the instances by walking the GPU instances, as one with no compute instance has no MIG device."""
    devices: dict[int, list[tuple[int | None, str | None, int]]] = {}
    handles: dict[int, object] = {}
    for index in range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if device := optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index, errors=BROKEN):
            attributes = optional(pynvml.nvmlDeviceGetAttributes, device)
            slices = attributes.computeInstanceSliceCount if attributes else 0
            entry = pynvml.nvmlDeviceGetComputeInstanceId(device), pynvml.nvmlDeviceGetUUID(device), slices
            instance_id = pynvml.nvmlDeviceGetGpuInstanceId(device)
            devices.setdefault(instance_id, []).append(entry)
            handles[instance_id] = device
    found = [
        MigInstance(info.profileId, info.placement.start, info.id, *device)
        for _, info in _gpu_instances(handle, profile_ids)
        for device in devices.get(info.id) or [(None, None, 0)]
    ]
    found.sort(key=lambda instance: (instance.start, instance.compute_id or 0))
    return Walk(tuple(found), handles)


def apply(handle: object, profile_ids: Collection[int], change: Mapping[str, Any]) -> None:
    """Apply a change. Each step may already have been done by an earlier attempt."""
    # Listing the instances takes seconds under load, so it is done only when needed.
    found = _walk(handle, profile_ids).instances if change["destroy"] else ()
    for place in dict.fromkeys((profile_id, start) for profile_id, start, _ in change["destroy"]):
        present = [instance for instance in found if (instance.profile_id, instance.start) == place]
        _destroy(handle, place, present, {uuid for *_, uuid in change["destroy"]})
    if (enabled := change["enabled"]) is not None:
        activation = pynvml.nvmlDeviceSetMigMode(handle, int(enabled))
        if bool(pynvml.nvmlDeviceGetMigMode(handle)[0]) != enabled:
            why = pynvml.NVMLError(activation) if activation else "it is pending"
            raise MigError(f"MIG mode did not turn {'on' if enabled else 'off'}: {why}")
    for placement in change["create"]:
        _create(handle, *placement)


def _gpu_instances(handle: object, profile_ids: Collection[int]) -> Iterator[tuple[object, Any]]:
    query = pynvml.nvmlDeviceGetGpuInstances
    for profile_id in profile_ids:
        handles = (pynvml.c_nvmlGpuInstance_t * _MAX_INSTANCES)()
        count = ctypes.c_uint()
        if optional(query, handle, profile_id, handles, ctypes.byref(count), errors=BROKEN) is not None:
            for instance in handles[: count.value]:
                yield instance, pynvml.nvmlGpuInstanceGetInfo(instance)


def _compute_ids(instance: object, slices: int) -> list[int]:
    """Return the IDs of a GPU instance's compute instances.

    All are below `slices`: the driver assigns the lowest free ID, and each takes at least one slice.
    """
    query = pynvml.nvmlGpuInstanceGetComputeInstanceById
    return [number for number in range(slices) if optional(query, instance, number, errors=BROKEN)]


def _gpu_instance_at(handle: object, profile_id: int, start: int) -> object | None:
    return next(
        (
            instance
            for instance, info in _gpu_instances(handle, [profile_id])
            if info.placement.start == start
        ),
        None,
    )


def _destroy(
    handle: object, place: Sequence[int], present: Sequence[MigInstance], uuids: Collection[str | None]
) -> None:
    """Destroy the MIG devices with these UUIDs, and their GPU instance if no other device is left in it.

    The driver reuses IDs, so the GPU instance is found by its profile and start.
    """
    if not (present and (instance := _gpu_instance_at(handle, *place))):
        return
    for device in present:
        if device.uuid and device.uuid in uuids:
            pynvml.nvmlComputeInstanceDestroy(
                pynvml.nvmlGpuInstanceGetComputeInstanceById(instance, device.compute_id)
            )
    if all(device.uuid in (None, *uuids) for device in present):
        pynvml.nvmlGpuInstanceDestroy(instance)


def _create(handle: object, profile_id: int, start: int, size: int, slices: int) -> None:
    if instance := _gpu_instance_at(handle, profile_id, start):
        if any(device.start == start and device.uuid for device in _walk(handle, [profile_id]).instances):
            return
    else:
        placement = pynvml.c_nvmlGpuInstancePlacement_t(start, size)
        instance = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
            handle, profile_id, ctypes.byref(placement)
        )
    asked = (pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo, instance)
    profiles = (optional(*asked, index, 0, 1) for index in range(_COMPUTE_PROFILES))
    filling = [profile for profile in profiles if profile and profile.sliceCount == slices]
    if not filling:
        raise MigError(f"the driver has no compute instance that fills {slices} slices")
    # In an instance with double memory, a later profile of the same size has more multiprocessors.
    largest = max(filling, key=lambda profile: profile.multiprocessorCount)
    pynvml.nvmlGpuInstanceCreateComputeInstance(instance, largest.id)
