"""Chooses the free GPUs that suit one container best, for the kubelet's GetPreferredAllocation call."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from gpuyard.domain.attributes import link_group
from gpuyard.domain.gpu import Gpu

_Topology = tuple[str, int | None, str | None]
"""A GPU's link group, NUMA node and PCIe root. These are its levels, with the most important one first."""


def preferred_gpus(
    free: Sequence[Gpu],
    required: Sequence[Gpu],
    size: int,
    warned: Container[str] = (),
    *,
    packs: bool = False,
) -> list[Gpu]:
    """Return the best GPUs. One whose PCI address is in `warned` is taken only if the others are too few.

    Replicas are spread over the GPUs or, with `packs`, taken from the GPU that has the fewest left.
    """
    sound = [gpu for gpu in free if (gpu.parent or gpu.address) not in warned and gpu not in required]
    if len(required) + len(sound) >= size:
        free = [*required, *sound]
    else:
        required = [*required, *sound]
    if size > 0 and any(gpu.sharing for gpu in free):
        others = [gpu for gpu in free if gpu not in required]
        return [*required, *(_packed(others) if packs else _spread(others))][:size]
    return _closest(free, required, size)


def _closest(free: Sequence[Gpu], required: Sequence[Gpu], size: int) -> list[Gpu]:
    """Return the GPUs that span the fewest link groups, then NUMA nodes, and then PCIe roots.

    Among equal choices, the smallest groups that fit are used. That leaves large groups whole for large pods.
    """
    if size <= 0:
        return []
    gpus = {_key(gpu): gpu for gpu in (*free, *required)}
    topologies = {key: (link_group(gpu), gpu.pci.numa_node, gpu.pci.root) for key, gpu in gpus.items()}
    group_sizes = _count_by_level(topologies.values())

    def cost(chosen: Sequence[str]) -> list[int]:
        groups_used = _count_by_level(topologies[key] for key in chosen)
        sizes_used = [
            sum(sizes[group] for group in groups)
            for sizes, groups in zip(group_sizes, groups_used, strict=True)
        ]
        return [*map(len, groups_used), *sizes_used]

    if required:
        seeds = [list(map(_key, required))]
    else:
        # GPUs with the same topology lead to equally good choices, so only the first of each is tried.
        first_with_topology = {topology: key for key, topology in reversed(topologies.items())}
        seeds = [[key] for key in sorted(first_with_topology.values())]
    best: list[str] = min((_grow(seed, topologies, size) for seed in seeds), key=cost, default=[])
    return [gpus[key] for key in best]


def _spread(free: Sequence[Gpu]) -> list[Gpu]:
    """Order replicas so that each GPU gives one before any gives a second, with the least used GPU first."""
    free_replicas = Counter(map(_key, free))
    taken: Counter[str] = Counter()
    ranks = []
    for key in map(_key, free):
        ranks.append((taken[key], -free_replicas[key]))
        taken[key] += 1
    return [gpu for _, gpu in sorted(zip(ranks, free, strict=True), key=lambda pair: pair[0])]


def _packed(free: Sequence[Gpu]) -> list[Gpu]:
    free_replicas = Counter(map(_key, free))
    return sorted(free, key=lambda gpu: (free_replicas[_key(gpu)], _key(gpu)))


def _key(gpu: Gpu) -> str:
    return f"{gpu.address} {gpu.partition.ids}" if gpu.partition else gpu.address


def _count_by_level(topologies: Iterable[_Topology]) -> list[Counter[object]]:
    """Return, for each level of the topology, how many of the GPUs are in each of its groups."""
    return [Counter(level) for level in zip(*topologies, strict=True)]


def _grow(seed: Sequence[str], topologies: Mapping[str, _Topology], size: int) -> list[str]:
    """Add the nearest GPU to `seed` until it has `size` GPUs."""
    chosen = list(seed)
    remaining = {key: topology for key, topology in topologies.items() if key not in chosen}
    while remaining and len(chosen) < size:
        nearest = _nearest([topologies[key] for key in chosen], remaining)
        chosen.append(nearest)
        del remaining[nearest]
    return chosen


def _nearest(chosen: Sequence[_Topology], remaining: Mapping[str, _Topology]) -> str:
    """Prefer a group that is already used. Otherwise take the largest, which may save entering a third."""
    groups_used = _count_by_level(chosen)
    group_sizes = _count_by_level(remaining.values())

    def distance(key: str) -> list[tuple[bool, int]]:
        return [
            (False, 0) if group in used else (True, -sizes[group])
            for group, used, sizes in zip(remaining[key], groups_used, group_sizes, strict=True)
        ]

    return min(remaining, key=distance)
