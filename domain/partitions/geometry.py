"""Works out where partitions fit on a GPU."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition, PartitionProfile


def capacity(profiles: Sequence[PartitionProfile]) -> dict[str, int]:
    """Return the resources of the whole GPU, which are the most that any one profile has of each."""
    totals: Counter[str] = Counter()
    for profile in profiles:
        totals |= Counter(profile.resources)
    return {name: totals[name] for profile in profiles for name in profile.resources}


def placements(profiles: Sequence[PartitionProfile]) -> list[Partition]:
    """Return every placement of every profile. Those that block the fewest larger ones come first."""
    candidates = [Partition(profile, start) for profile in profiles for start in profile.starts]

    def preference(partition: Partition) -> tuple[int, ...]:
        profile = partition.profile
        blocked_slices = sum(
            other.profile.slices
            for other in candidates
            if other.profile.slices > profile.slices and other.mask & partition.mask
        )
        return profile.slices, profile.memory_mib, profile.id, blocked_slices, -partition.start

    return sorted(candidates, key=preference)


def arrangements(
    profiles: Sequence[PartitionProfile], counts: Mapping[str, int]
) -> Iterator[tuple[Partition, ...]]:
    """Yield every way to fit `counts` of each profile. Those that leave the most room come first."""
    wanted = [profile for profile in profiles if counts.get(profile.name)]
    wanted.sort(key=lambda profile: -profile.size)
    if any(counts[profile.name] > profile.max_instances for profile in wanted):
        return
    for resource, total in capacity(profiles).items():
        if sum(profile.resources.get(resource, 0) * counts[profile.name] for profile in wanted) > total:
            return
    candidates = placements(profiles)

    def fill(remaining: Sequence[PartitionProfile], taken_mask: int) -> Iterator[tuple[Partition, ...]]:
        if not remaining:
            yield ()
            return
        profile = remaining[0]
        free = [p for p in candidates if p.profile.id == profile.id and not p.mask & taken_mask]
        for chosen in combinations(free, counts[profile.name]):
            if any(one.mask & other.mask for one, other in combinations(chosen, 2)):
                continue
            chosen_mask = sum(partition.mask for partition in chosen)
            for others in fill(remaining[1:], taken_mask + chosen_mask):
                yield (*chosen, *others)

    yield from fill(wanted, 0)


def max_count(profiles: Sequence[PartitionProfile], profile: PartitionProfile) -> int:
    """Return how many partitions of `profile` fit on an empty GPU."""
    for count in range(profile.max_instances, 0, -1):
        if any(arrangements(profiles, {profile.name: count})):
            return count
    return 0


def uniform_partitions(gpus: Sequence[Gpu]) -> list[Partition]:
    """Return the GPUs' partitions if every responsive GPU has some and all are of one profile."""
    partitions: list[Partition] = []
    for gpu in gpus:
        if gpu.responsive:
            usable = [partition for partition in gpu.partitions if partition.uuid]
            if not usable:
                return []
            partitions += usable
    return partitions if len({partition.name for partition in partitions}) == 1 else []
