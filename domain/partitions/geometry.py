"""Where partitions fit on a card."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition, PartitionProfile


def capacity(profiles: Sequence[PartitionProfile]) -> dict[str, int]:
    """The whole card's, which its largest profile has."""
    totals: Counter[str] = Counter()
    for profile in profiles:
        totals |= Counter(profile.resources)
    return {name: totals[name] for profile in profiles for name in profile.resources}


def placements(profiles: Sequence[PartitionProfile]) -> list[Partition]:
    """Every one. For each profile, those come first that rule out least of what is larger."""
    every = [Partition(profile, start) for profile in profiles for start in profile.starts]

    def harm(partition: Partition) -> tuple[int, int]:
        larger = (other for other in every if other.profile.slices > partition.profile.slices)
        return sum(other.profile.slices for other in larger if other.mask & partition.mask), -partition.start

    return sorted(every, key=lambda p: (p.profile.slices, p.profile.memory_mib, p.profile.id, harm(p)))


def arrangements(
    profiles: Sequence[PartitionProfile], counts: Mapping[str, int]
) -> Iterator[tuple[Partition, ...]]:
    """Every way in which that many of each profile fit together, those that leave most room first."""
    wanted = sorted((p for p in profiles if counts.get(p.name)), key=lambda profile: -profile.size)
    if any(counts[profile.name] > profile.max_instances for profile in wanted) or any(
        sum(profile.resources.get(name, 0) * counts[profile.name] for profile in wanted) > total
        for name, total in capacity(profiles).items()
    ):
        return
    every = placements(profiles)

    def fill(rest: Sequence[PartitionProfile], taken: int) -> Iterator[tuple[Partition, ...]]:
        if not rest:
            yield ()
            return
        free = [p for p in every if p.profile.id == rest[0].id and not p.mask & taken]
        for chosen in combinations(free, counts[rest[0].name]):
            if not any(one.mask & other.mask for one, other in combinations(chosen, 2)):
                yield from ((*chosen, *more) for more in fill(rest[1:], taken + sum(p.mask for p in chosen)))

    yield from fill(wanted, 0)


def max_count(profiles: Sequence[PartitionProfile], profile: PartitionProfile) -> int:
    fitting = (
        n for n in range(profile.max_instances, 0, -1) if any(arrangements(profiles, {profile.name: n}))
    )
    return next(fitting, 0)


def uniform_partitions(cards: Sequence[Gpu]) -> list[Partition]:
    """All of their partitions, if every card that can tell has some and they are of one profile."""
    own = [
        [partition for partition in card.partitions if partition.uuid] for card in cards if card.responsive
    ]
    partitions = [partition for some in own for partition in some]
    return partitions if all(own) and len({partition.name for partition in partitions}) == 1 else []
