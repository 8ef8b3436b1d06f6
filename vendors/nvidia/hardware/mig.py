"""Lists, makes and destroys MIG instances. It runs in the child process: see `nvml`."""

import ctypes
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pynvml

from gpuyard.vendors.nvidia.hardware.queries import optional
from gpuyard.vendors.nvidia.readings import Instance

_MAX_INSTANCES = 16
# NVML's index of the compute instance that fills a GPU instance of so many slices.
_FILLING = {1: 0, 2: 1, 3: 2, 4: 3, 7: 4, 8: 5, 6: 6}


class Refusal(Exception):
    pass


def instances(handle: object, profile_ids: Collection[int]) -> tuple[Instance, ...]:
    """By walking the GPU instances, since one with no compute instance has no MIG device."""
    devices: dict[int, list[tuple[int | None, str | None, int]]] = {}
    for index in range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if device := optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
            attributes = optional(pynvml.nvmlDeviceGetAttributes, device)
            slices = attributes.computeInstanceSliceCount if attributes else 0
            own = pynvml.nvmlDeviceGetComputeInstanceId(device), pynvml.nvmlDeviceGetUUID(device), slices
            devices.setdefault(pynvml.nvmlDeviceGetGpuInstanceId(device), []).append(own)
    found = [
        Instance(info.profileId, info.placement.start, info.id, *device)
        for _, info in _gpu_instances(handle, profile_ids)
        for device in devices.get(info.id) or [(None, None, 0)]
    ]
    return tuple(sorted(found, key=lambda instance: (instance.start, instance.compute_id or 0)))


def apply(handle: object, profile_ids: Collection[int], change: Mapping[str, Any]) -> None:
    """Each part may have been done before."""
    for profile_id, start, uuid in change["destroy"]:
        _destroy(handle, profile_ids, (profile_id, start), uuid)
    if (enabled := change["enabled"]) is not None:
        activation = pynvml.nvmlDeviceSetMigMode(handle, int(enabled))
        if bool(pynvml.nvmlDeviceGetMigMode(handle)[0]) != enabled:
            why = pynvml.NVMLError(activation) if activation else "it is pending"
            raise Refusal(f"MIG mode did not turn {'on' if enabled else 'off'}: {why}")
    for placement in change["create"]:
        _create(handle, *placement)


def _gpu_instances(handle: object, profile_ids: Collection[int]) -> Iterator[tuple[object, Any]]:
    for profile_id in profile_ids:
        handles, count = (pynvml.c_nvmlGpuInstance_t * _MAX_INSTANCES)(), ctypes.c_uint()
        if (
            optional(pynvml.nvmlDeviceGetGpuInstances, handle, profile_id, handles, ctypes.byref(count))
            is not None
        ):
            yield from ((own, pynvml.nvmlGpuInstanceGetInfo(own)) for own in handles[: count.value])


def _at(handle: object, profile_id: int, start: int) -> object | None:
    return next(
        (own for own, info in _gpu_instances(handle, [profile_id]) if info.placement.start == start), None
    )


def _destroy(handle: object, profile_ids: Collection[int], place: Sequence[int], uuid: str | None) -> None:
    """IDs are used again, so it is found by its place, and must still be the device that was meant."""
    there = [own for own in instances(handle, profile_ids) if (own.profile_id, own.start) == place]
    if not (there and (instance := _at(handle, *place))):
        return
    for own in there:
        if own.uuid and own.uuid == uuid:
            pynvml.nvmlComputeInstanceDestroy(
                pynvml.nvmlGpuInstanceGetComputeInstanceById(instance, own.compute_id)
            )
    if all(own.uuid in (None, uuid) for own in there):
        pynvml.nvmlGpuInstanceDestroy(instance)


def _create(handle: object, profile_id: int, start: int, size: int, slices: int) -> None:
    if instance := _at(handle, profile_id, start):
        if any(own.start == start and own.uuid for own in instances(handle, [profile_id])):
            return
    else:
        placement = pynvml.c_nvmlGpuInstancePlacement_t(start, size)
        instance = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
            handle, profile_id, ctypes.byref(placement)
        )
    if slices not in _FILLING:
        raise Refusal(f"no compute instance is known that fills {slices} slices")
    profile = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, _FILLING[slices], 0, 1)
    pynvml.nvmlGpuInstanceCreateComputeInstance(instance, profile.id)
