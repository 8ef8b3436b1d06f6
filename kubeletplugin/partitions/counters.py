"""Shared counters, through which the scheduler keeps a card's forms from overlapping."""

from typing import Any

from gpuyard.api.gpu import Gpu
from gpuyard.api.partitions import geometry, names

Json = dict[str, Any]


def counter_set(device: str, gpu: Gpu) -> Json:
    """The card's, with all that it has."""
    profiles = gpu.partitioning.profiles if gpu.partitioning else ()
    slices = range(max((start + profile.size for profile in profiles for start in profile.starts), default=0))
    amounts = _counters(geometry.capacity(profiles) if slices else {"card": 1}, slices)
    return {"name": names.card_of(device), "counters": amounts}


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
