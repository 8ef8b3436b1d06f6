"""Builds the shared counters that keep the scheduler from allocating overlapping devices of one GPU."""

from gpuyard.api.json_types import Json
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import geometry, names


def counter_set(device_name: str, gpu: Gpu) -> Json:
    """Return the counter set of the GPU that the device belongs to, with all that the GPU has."""
    profiles = gpu.partitioning.profiles if gpu.partitioning else ()
    slice_count = max((start + profile.size for profile in profiles for start in profile.starts), default=0)
    resources = geometry.capacity(profiles) if slice_count else {"card": 1}
    return {"name": names.gpu_name_of(device_name), "counters": _counters(resources, range(slice_count))}


def consumption(device_name: str, gpu: Gpu) -> Json:
    """Return the counters that the device consumes. A whole GPU takes all, which excludes its partitions."""
    whole = counter_set(device_name, gpu)
    partition = gpu.partition
    if not partition:
        return {"counterSet": whole["name"], "counters": whole["counters"]}
    slices = range(partition.start, partition.start + partition.profile.size)
    return {"counterSet": whole["name"], "counters": _counters(dict(partition.profile.resources), slices)}


def _counters(resources: dict[str, int], slices: range) -> Json:
    amounts = resources | {f"memory-slice-{number}": 1 for number in slices}
    return {name: {"value": str(amount)} for name, amount in amounts.items() if amount}
