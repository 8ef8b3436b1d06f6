"""Shared counters, through which the scheduler keeps a card's forms from overlapping."""

from gpuyard.api.json_types import Json
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions import geometry, names


def counter_set(device: str, gpu: Gpu) -> Json:
    """The card's, with all that it has."""
    profiles = gpu.partitioning.profiles if gpu.partitioning else ()
    slices = range(max((start + profile.size for profile in profiles for start in profile.starts), default=0))
    amounts = _counters(geometry.capacity(profiles) if slices else {"card": 1}, slices)
    return {"name": names.gpu_name_of(device), "counters": amounts}


def consumption(device: str, gpu: Gpu) -> Json:
    """A whole card takes everything, or it could be allocated beside a partition."""
    whole, part = counter_set(device, gpu), gpu.partition
    if not part:
        return {"counterSet": whole["name"], "counters": whole["counters"]}
    slices = range(part.start, part.start + part.profile.size)
    return {"counterSet": whole["name"], "counters": _counters(dict(part.profile.resources), slices)}


def _counters(resources: dict[str, int], slices: range) -> Json:
    amounts = resources | {f"memory-slice-{number}": 1 for number in slices}
    return {name: {"value": str(amount)} for name, amount in amounts.items() if amount}
