"""Counts how many claims the devices of a ResourceSlice could serve at the same time.

One GPU can be listed as several devices that exclude each other: the whole GPU, each partition that could be
created on demand, and the GPU for passthrough. The last two are called alternatives here.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from gpuyard.allocator.device_classes import SelectorAttributes
from gpuyard.kube.objects import Device
from gpuyard.kube.quantities import parse_amount


@dataclass(frozen=True, slots=True)
class CountedDevice:
    """What counting needs to know about one device."""

    name: str
    attributes: SelectorAttributes
    claims: int = 1
    """How many claims the device could serve, if each takes the default amounts."""
    counter_set: str | None = None
    """The counter set that the device shares with the other devices of its GPU, if there are any."""
    is_alternative: bool = False
    counters: tuple[tuple[str, Decimal], ...] = ()
    """How much of each counter an alternative consumes."""

    @classmethod
    def of(cls, device: Device, attributes: SelectorAttributes) -> "CountedDevice":
        if "consumesCounters" not in device:
            return _interned(cls(device["name"], attributes, _claims_served(device)))
        consumed = device["consumesCounters"][0]
        counter_set = consumed["counterSet"]
        if ("type", "gpu") in attributes:
            return _interned(cls(device["name"], attributes, _claims_served(device), counter_set))
        counters = tuple((name, parse_amount(used["value"])) for name, used in consumed["counters"].items())
        return _interned(cls(device["name"], attributes, 1, counter_set, True, counters))


class AllocationOption(NamedTuple):
    """One way in which a GPU, or a device that stands alone, can be allocated."""

    attributes: SelectorAttributes
    claims: int
    is_alternative: bool = False


TaintTest = Callable[[CountedDevice], bool]


def count_claims(
    devices: Iterable[CountedDevice], is_tainted: TaintTest = lambda _: False
) -> tuple[Counter[SelectorAttributes], Counter[SelectorAttributes]]:
    """Return how many claims the ordinary devices could serve, and how many the alternatives could."""
    ordinary = Counter[SelectorAttributes]()
    alternatives = Counter[SelectorAttributes]()
    alternatives_by_gpu: dict[str | None, list[CountedDevice]] = {}
    for device in devices:
        if device.is_alternative:
            alternatives_by_gpu.setdefault(device.counter_set, []).append(device)
        elif not is_tainted(device):
            ordinary[device.attributes] += device.claims
    for of_gpu in alternatives_by_gpu.values():
        by_profile: dict[SelectorAttributes, list[CountedDevice]] = {}
        for device in of_gpu:
            if not is_tainted(device):
                by_profile.setdefault(device.attributes, []).append(device)
        for attributes, placements in by_profile.items():
            alternatives[attributes] += _fitting_together(placements, of_gpu)
    return ordinary, alternatives


def count_options(
    devices: Iterable[CountedDevice], is_tainted: TaintTest
) -> Counter[frozenset[AllocationOption]]:
    """Count a pool's hardware, each piece as its set of mutually exclusive options. Most have only one."""
    hardware = Counter[frozenset[AllocationOption]]()
    by_gpu: dict[str, list[CountedDevice]] = {}
    for device in devices:
        if device.counter_set is not None:
            by_gpu.setdefault(device.counter_set, []).append(device)
        elif not is_tainted(device):
            hardware[frozenset([AllocationOption(device.attributes, device.claims)])] += 1
    for of_gpu in by_gpu.values():
        whole, alternatives = count_claims(of_gpu, is_tainted)
        options = [AllocationOption(*entry) for entry in whole.items()]
        options += [AllocationOption(*entry, is_alternative=True) for entry in alternatives.items()]
        if options:
            hardware[frozenset(options)] += 1
    return hardware


@lru_cache(maxsize=4096)
def _interned(device: CountedDevice) -> CountedDevice:
    """Share equal devices. They are named after PCI slots, so nodes of one model have the same ones."""
    return device


def _fitting_together(placements: Sequence[CountedDevice], of_gpu: Sequence[CountedDevice]) -> int:
    """Return how many placements of one partition profile fit on their GPU at the same time."""
    # The GPU's largest alternative consumes all of every counter.
    totals = dict(max(of_gpu, key=lambda device: len(device.counters)).counters)
    # A counter that only some placements consume, such as one memory slice, does not limit the others.
    common = dict(placements[-1].counters).keys() & totals.keys()
    limits = [int(totals[name] / used) for name, used in placements[0].counters if used and name in common]
    return min([len(placements), *limits])


def _claims_served(device: Device) -> int:
    if not device.get("allowMultipleAllocations"):
        return 1
    limits = []
    for capacity in device.get("capacity", {}).values():
        default = parse_amount(capacity.get("requestPolicy", {}).get("default", capacity["value"]))
        if default:
            limits.append(int(parse_amount(capacity["value"]) / default))
    return min(limits, default=1)
