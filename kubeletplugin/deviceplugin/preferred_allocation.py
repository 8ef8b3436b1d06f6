"""Which free GPUs suit one container best."""

from collections import Counter
from collections.abc import Sequence

from gpuyard.domain.attributes import link_group
from gpuyard.domain.gpu import Gpu

# What GPUs gain by having in common, the most important first.
_Place = tuple[str, int | None, str | None]


def preferred_gpus(free: Sequence[Gpu], required: Sequence[Gpu], size: int) -> list[Gpu]:
    """The fewest link groups, then NUMA nodes, then PCIe roots. Ties go to the smallest that fit.

    That leaves the large ones whole for a large pod.
    """
    if any(gpu.sharing for gpu in free):
        return [*required, *_spread([gpu for gpu in free if gpu not in required])][: max(size, 0)]
    gpus = {_key(gpu): gpu for gpu in (*free, *required)}
    places = {at: (link_group(gpu), gpu.pci.numa_node, gpu.pci.root) for at, gpu in gpus.items()}
    room = [Counter(level) for level in zip(*places.values(), strict=True)]

    def cost(chosen: Sequence[str]) -> list[int]:
        used = [set(level) for level in zip(*(places[at] for at in chosen), strict=True)]
        sizes = [sum(counts[part] for part in parts) for counts, parts in zip(room, used, strict=True)]
        return [*map(len, used), *sizes]

    one_of_each = {place: at for at, place in reversed(places.items())}
    starts = [list(map(_key, required))] if required else [[at] for at in sorted(one_of_each.values())]
    best: list[str] = min((_grow(start, places, size) for start in starts), key=cost, default=[])
    return [gpus[at] for at in best] if size > 0 else []


def _spread(free: Sequence[Gpu]) -> list[Gpu]:
    """A share of each GPU before a second of any, and the least used GPUs first."""
    room, seen, ranks = Counter(map(_key, free)), Counter[str](), []
    for key in map(_key, free):
        ranks.append((seen[key], -room[key]))
        seen[key] += 1
    return [free[position] for position in sorted(range(len(free)), key=ranks.__getitem__)]


def _key(gpu: Gpu) -> str:
    return f"{gpu.address} {gpu.partition.ids}" if gpu.partition else gpu.address


def _grow(chosen: list[str], places: dict[str, _Place], size: int) -> list[str]:
    left = {at: place for at, place in places.items() if at not in chosen}
    while left and len(chosen) < size:
        chosen.append(nearest := _nearest([places[at] for at in chosen], left))
        del left[nearest]
    return chosen


def _nearest(taken: Sequence[_Place], left: dict[str, _Place]) -> str:
    """Where another group has to be entered, the largest, which may spare entering a third."""
    used = [set(level) for level in zip(*taken, strict=True)]
    room = [Counter(level) for level in zip(*left.values(), strict=True)]

    def distance(at: str) -> list[tuple[bool, int]]:
        return [
            (False, 0) if part in parts else (True, -counts[part])
            for part, parts, counts in zip(left[at], used, room, strict=True)
        ]

    return min(left, key=distance)
