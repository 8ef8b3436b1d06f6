"""ResourceSlices as data: those that should exist, and the writes that get there from those that do."""

import hashlib
from collections.abc import Mapping, Sequence
from enum import StrEnum

from gpuyard.api.health import UNHEALTHY_TAINT
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.domain import attributes
from gpuyard.domain.gpu import Gpu, Sharing
from gpuyard.domain.health import DeviceTaint
from gpuyard.domain.partitions import counters
from gpuyard.domain.partitions.names import gpu_name_of
from gpuyard.vendors.profile import VendorProfile

Taints = Mapping[str, Sequence[DeviceTaint]]
"""By device name."""

# The limit is 128, but half of that once any device has a taint.
DEVICES_PER_SLICE = 64
_SETS_PER_SLICE = 8
_MAX_NAME = 253


class CounterPlacement(StrEnum):
    """Where shared counters go. No one way is valid both on Kubernetes 1.34 and later."""

    BESIDE = "beside"
    """In the slice of the devices that consume them."""
    APART = "apart"


def build_slices(
    node: str,
    dialect: VendorProfile,
    gpus: Sequence[Gpu],
    taints: Taints | None = None,
    place: CounterPlacement = CounterPlacement.BESIDE,
) -> list[Json]:
    """No GPU, no slice. The order of the devices is the scheduler's order of preference."""
    gpus = sorted(gpus, key=lambda gpu: bool(gpu.integrated))
    devices = [
        _device(dialect, gpu, taints.get(dialect.device_name(gpu), ()) if taints else ()) for gpu in gpus
    ]
    named = {gpu_name_of(d["name"]): (d["name"], g) for d, g in zip(devices, gpus, strict=True) if g.counted}
    sets = [counters.counter_set(*one) for one in named.values()]
    if place is CounterPlacement.APART:
        parts = [
            *_split_evenly("sharedCounters", sets, _SETS_PER_SLICE),
            *_split_evenly("devices", devices, DEVICES_PER_SLICE),
        ]
    else:
        parts = _split_evenly(
            "devices", [d for d in devices if "consumesCounters" not in d], DEVICES_PER_SLICE
        )
        for own in sets:
            consumers = [device for device in devices if gpu_name_of(device["name"]) == own["name"]]
            parts.append({"sharedCounters": [own], "devices": consumers[:DEVICES_PER_SLICE]})
    pool = {"name": node, "generation": 1, "resourceSliceCount": len(parts)}
    return [
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": _name(node, dialect.driver, index), "labels": MANAGED_BY},
            "spec": {"driver": dialect.driver, "nodeName": node, "pool": pool, **part},
        }
        for index, part in enumerate(parts)
    ]


def _split_evenly(key: str, items: Sequence[Json], most: int) -> list[Json]:
    """Splits evenly. With DRAConsumableCapacity, a request larger than a slice can crash 1.34's scheduler."""
    count = -(-len(items) // most)
    return [{key: items[n * len(items) // count : (n + 1) * len(items) // count]} for n in range(count)]


def _device(dialect: VendorProfile, gpu: Gpu, taints: Sequence[DeviceTaint]) -> Json:
    own = dialect.attributes(gpu, faulty=any(taint.key == UNHEALTHY_TAINT for taint in taints))
    device: Json = {
        "name": dialect.device_name(gpu),
        "attributes": attributes.encode({**own, **attributes.common_attributes(gpu)}),
    }
    if capacity := dialect.capacity(gpu):
        device["capacity"] = {name: {"value": value} for name, value in capacity.items()}
    if gpu.sharing and gpu.consumable:
        device |= {"allowMultipleAllocations": True, "capacity": _consumable(capacity, gpu, gpu.sharing)}
    elif gpu.sharing and gpu.sharing.shares:  # A claim that asks for one share then fits a replica too.
        device["capacity"] = {**device.get("capacity", {}), "shares": {"value": "1"}}
    if gpu.counted:
        device["consumesCounters"] = [counters.consumption(device["name"], gpu)]
    if taints:  # With a time of our own, or the server's would look like a difference.
        device["taints"] = [
            {"key": t.key, "value": str(t.value), "effect": "NoSchedule", "timeAdded": t.since}
            for t in taints
        ]
    return device


def _consumable(capacity: Mapping[str, str], gpu: Gpu, sharing: Sharing) -> Json:
    """A claim is charged all of any capacity that has no default, so each gets one."""
    found = {name: {"value": value, "requestPolicy": {"default": "0"}} for name, value in capacity.items()}
    if sharing.shares:
        name, value, default, unit = "shares", str(sharing.shares), "1", "1"
    else:
        portion = min(sharing.memory_mib or 0, gpu.device_memory_mib or 0)
        name, value, default, unit = "memory", capacity["memory"], attributes.mebibytes(portion), "1Mi"
    policy = {"default": default, "validRange": {"min": unit, "step": unit}}
    return {**found, name: {"value": value, "requestPolicy": policy}}


def _name(node: str, driver: str, index: int) -> str:
    """Fixed, so that a create that is repeated after a timeout makes no second slice."""
    suffix = f"-{driver}-{index}"
    if len(node + suffix) > _MAX_NAME:
        digest = hashlib.sha256(node.encode()).hexdigest()[:10]
        node = node[: _MAX_NAME - len(suffix) - 11].rstrip("-.") + f"-{digest}"
    return node + suffix
