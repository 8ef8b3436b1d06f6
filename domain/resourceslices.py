"""Builds the ResourceSlices for a node's devices. The agent publishes them, and the CLI previews them."""

import hashlib
import math
from collections.abc import Container, Mapping, Sequence
from enum import StrEnum
from typing import Protocol

from gpuyard.api.health import UNHEALTHY_TAINT
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.domain import attributes
from gpuyard.domain.attributes import Attributes
from gpuyard.domain.gpu import Gpu, Sharing
from gpuyard.domain.health import DeviceTaint
from gpuyard.domain.partitions import counters
from gpuyard.domain.partitions.names import gpu_name_of

Taints = Mapping[str, Sequence[DeviceTaint]]
"""The taints of each device, by its name."""

# Kubernetes allows 128, but only half of that once any device has a taint.
DEVICES_PER_SLICE = 64
_COUNTER_SETS_PER_SLICE = 8
_MAX_NAME_LENGTH = 253
_MAX_ATTRIBUTES_AND_CAPACITIES = 32


class DeviceNaming(Protocol):
    """The part of a vendor's profile that describes its devices to Kubernetes."""

    @property
    def driver(self) -> str: ...

    def device_name(self, gpu: Gpu) -> str: ...

    def attributes(self, gpu: Gpu, *, faulty: bool) -> Attributes: ...

    def capacity(self, gpu: Gpu) -> Mapping[str, str]: ...


class CounterPlacement(StrEnum):
    """Which slice has the shared counters. Kubernetes 1.34 and later releases need different ones."""

    BESIDE = "beside"
    """They are in the slice of the devices that consume them, as 1.34 requires."""
    APART = "apart"
    """They are in slices of their own."""


def build_slices(
    node: str,
    profile: DeviceNaming,
    gpus: Sequence[Gpu],
    taints: Taints | None = None,
    placement: CounterPlacement = CounterPlacement.BESIDE,
    warned: Container[str] = (),
) -> list[Json]:
    """Return one driver's pool, which has no slice if there is no device.

    The scheduler prefers devices in the order in which they are listed, so integrated GPUs come last.
    Before them come the GPUs that have warnings, whose PCI addresses are in `warned`.
    """
    devices: list[Json] = []
    counter_sets: dict[str, Json] = {}
    for gpu in sorted(gpus, key=lambda gpu: (bool(gpu.integrated), (gpu.parent or gpu.address) in warned)):
        name = profile.device_name(gpu)
        devices.append(_device(profile, gpu, taints.get(name, ()) if taints else ()))
        if gpu.counted and gpu_name_of(name) not in counter_sets:
            counter_sets[gpu_name_of(name)] = counters.counter_set(name, gpu)
    contents = _slice_contents(devices, list(counter_sets.values()), placement)
    pool = {"name": node, "generation": 1, "resourceSliceCount": len(contents)}
    return [
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": _slice_name(node, profile.driver, index), "labels": MANAGED_BY},
            "spec": {"driver": profile.driver, "nodeName": node, "pool": pool, **content},
        }
        for index, content in enumerate(contents)
    ]


def _slice_contents(devices: list[Json], counter_sets: list[Json], placement: CounterPlacement) -> list[Json]:
    if placement is CounterPlacement.APART:
        return [
            *_split_evenly("sharedCounters", counter_sets, _COUNTER_SETS_PER_SLICE),
            *_split_evenly("devices", devices, DEVICES_PER_SLICE),
        ]
    uncounted = [device for device in devices if "consumesCounters" not in device]
    contents = _split_evenly("devices", uncounted, DEVICES_PER_SLICE)
    for counter_set in counter_sets:
        consumers = [device for device in devices if gpu_name_of(device["name"]) == counter_set["name"]]
        contents.append({"sharedCounters": [counter_set], "devices": consumers[:DEVICES_PER_SLICE]})
    return contents


def _split_evenly(key: str, items: Sequence[Json], limit: int) -> list[Json]:
    """No slice is left small: with DRAConsumableCapacity, a larger request can crash 1.34's scheduler."""
    count = math.ceil(len(items) / limit)
    return [{key: items[n * len(items) // count : (n + 1) * len(items) // count]} for n in range(count)]


def _device(profile: DeviceNaming, gpu: Gpu, taints: Sequence[DeviceTaint]) -> Json:
    faulty = any(taint.key == UNHEALTHY_TAINT for taint in taints)
    vendor_attributes = profile.attributes(gpu, faulty=faulty)
    device: Json = {
        "name": profile.device_name(gpu),
        "attributes": attributes.encode({**vendor_attributes, **attributes.common_attributes(gpu)}),
    }
    capacity = profile.capacity(gpu)
    if capacity:
        device["capacity"] = {name: {"value": value} for name, value in capacity.items()}
    if gpu.sharing and gpu.consumable:
        device["allowMultipleAllocations"] = True
        device["capacity"] = _consumable_capacity(capacity, gpu, gpu.sharing)
    elif gpu.sharing and gpu.sharing.shares:  # A claim that asks for one share then fits a replica too.
        device["capacity"] = {**device.get("capacity", {}), "shares": {"value": "1"}}
    # One entry too many makes the server refuse the whole slice. A vendor lists its optional ones last.
    excess = len(device["attributes"]) + len(device.get("capacity", ())) - _MAX_ATTRIBUTES_AND_CAPACITIES
    if excess > 0:
        for name in [name for name in vendor_attributes if name in device["attributes"]][-excess:]:
            del device["attributes"][name]
    if gpu.counted:
        device["consumesCounters"] = [counters.consumption(device["name"], gpu)]
    if taints:
        # We set timeAdded. If the server did, the stored slice would always differ from the desired one.
        device["taints"] = [
            {"key": taint.key, "value": str(taint.value), "effect": "NoSchedule", "timeAdded": taint.since}
            for taint in taints
        ]
    return device


def _consumable_capacity(capacity: Mapping[str, str], gpu: Gpu, sharing: Sharing) -> Json:
    """A claim is charged the whole of any capacity that has no default, so each capacity gets one."""
    found: Json = {
        name: {"value": value, "requestPolicy": {"default": "0"}} for name, value in capacity.items()
    }
    if sharing.shares:
        found["shares"] = _divisible(str(sharing.shares), default="1", unit="1")
    else:
        default_mib = min(sharing.memory_mib or 0, gpu.device_memory_mib or 0)
        found["memory"] = _divisible(
            capacity["memory"], default=attributes.mebibytes(default_mib), unit="1Mi"
        )
    return found


def _divisible(total: str, *, default: str, unit: str) -> Json:
    return {"value": total, "requestPolicy": {"default": default, "validRange": {"min": unit, "step": unit}}}


def _slice_name(node: str, driver: str, index: int) -> str:
    """The name is fixed, so that a create that is repeated after a timeout makes no second slice."""
    suffix = f"-{driver}-{index}"
    if len(node + suffix) > _MAX_NAME_LENGTH:
        suffix = f"-{hashlib.sha256(node.encode()).hexdigest()[:10]}{suffix}"
        node = node[: _MAX_NAME_LENGTH - len(suffix)].rstrip("-.")
    return node + suffix
