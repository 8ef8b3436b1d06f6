"""From a card as it is to the shape that is asked of it, by the smallest change."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition, PartitionChange, Partitioning
from gpuyard.domain.partitions import geometry
from gpuyard.domain.partitions.layouts import SRIOV, DesiredLayout

FAILING = "Failing"
"""In place of a step, while the driver refuses it."""
MODE_CHANGE_PENDING = "ModeChangePending"
"""In place of a step, while a change of mode waits for a reset that the agent has not been able to do."""


class LayoutPhase(StrEnum):
    SETTLED = "Settled"
    IMPOSSIBLE = "Impossible"
    BLOCKED = "Blocked"
    PARTITIONING = "Partitioning"
    RESETTING = "Resetting"


@dataclass(frozen=True)
class PartsInUse:
    whole: bool = False
    """The card itself, one of its virtual functions, or a part that cannot be told."""
    placements: Collection[tuple[int, int]] = ()
    """By profile ID and start. After a reboot, a claim may hold one that does not exist yet."""


@dataclass(frozen=True)
class PartitionPlan:
    phase: LayoutPhase
    message: str = ""
    keep: Sequence[Partition] = ()
    change: PartitionChange = PartitionChange()  # noqa: RUF009 - it is immutable
    blocked: Sequence[Partition] = ()

    @property
    def is_final(self) -> bool:
        """Whether the card is offered as it is."""
        return self.phase in (LayoutPhase.SETTLED, LayoutPhase.IMPOSSIBLE)


def plan(gpu: Gpu, shape: DesiredLayout, busy: PartsInUse) -> PartitionPlan:
    parts = gpu.partitioning
    if shape.error and shape.source_pending:
        return PartitionPlan(LayoutPhase.BLOCKED, shape.error, [p for p in gpu.partitions if p.uuid])
    if shape.error:
        return PartitionPlan(LayoutPhase.IMPOSSIBLE, shape.error)
    if shape.sharing and not shape.sharing.replicas(gpu.memory_mib):
        return PartitionPlan(LayoutPhase.IMPOSSIBLE, "this card's memory is unknown; share it by count")
    if shape.passthrough and gpu.vfio_obstacle and not shape.functions:
        return PartitionPlan(LayoutPhase.IMPOSSIBLE, gpu.vfio_obstacle)
    if shape.keeps_partitions or not (parts or shape.technology):
        return PartitionPlan(LayoutPhase.SETTLED, keep=parts.partitions if parts else ())
    if not parts or shape.technology not in (None, parts.technology):
        return PartitionPlan(LayoutPhase.IMPOSSIBLE, f"this card has no {shape.technology}")
    return (
        _plan_virtual_functions(parts, shape.functions, busy)
        if parts.technology == SRIOV
        else _plan_mig_instances(parts, shape, busy)
    )


def _plan_virtual_functions(parts: Partitioning, wanted: int, busy: PartsInUse) -> PartitionPlan:
    if wanted > (parts.total_slices or 0):
        return PartitionPlan(
            LayoutPhase.IMPOSSIBLE, f"this card has {parts.total_slices} virtual functions at most"
        )
    if wanted == len(parts.functions):
        return PartitionPlan(LayoutPhase.SETTLED)
    change = PartitionChange(functions=wanted)
    if busy.whole:
        return PartitionPlan(
            LayoutPhase.BLOCKED, "the card or one of its virtual functions is in use", change=change
        )
    return PartitionPlan(
        LayoutPhase.PARTITIONING,
        f"going from {len(parts.functions)} to {wanted} virtual functions",
        change=change,
    )


def _plan_mig_instances(parts: Partitioning, shape: DesiredLayout, busy: PartsInUse) -> PartitionPlan:
    enable, known = shape.technology is not None, [profile.name for profile in parts.profiles]
    counts = {name: count for name, count in shape.profiles.items() if count}
    if not (known or parts.enabled):  # Some drivers list their profiles only once the mode is on.
        counts = {}
    if unknown := counts.keys() - set(known):
        return PartitionPlan(
            LayoutPhase.IMPOSSIBLE, f"this card has no profile {min(unknown)}; it has {', '.join(known)}"
        )
    if (target := _best_arrangement(parts, counts, busy)) is None:
        asked = ", ".join(f"{count} of {name}" for name, count in counts.items())
        return PartitionPlan(LayoutPhase.IMPOSSIBLE, f"{asked} do not fit on this card")
    places = {partition.key for partition in target}
    keep = [p for p in parts.partitions if p.key in places and p.uuid and not p.slices_used]
    destroy = [p for p in parts.partitions if p.key not in places or p.slices_used]
    create = [p for p in target if all(p.key != kept.key for kept in keep)]
    switch = enable if enable != parts.enabled or parts.changing else None
    if not (change := PartitionChange(destroy, switch, create)):
        return PartitionPlan(LayoutPhase.SETTLED, keep=keep)
    if blocked := [p for p in destroy if busy.whole or p.key in busy.placements]:
        return PartitionPlan(
            LayoutPhase.BLOCKED, f"in use: {', '.join(map(str, blocked))}", keep, change, blocked
        )
    if busy.whole or not places.issuperset(busy.placements):
        return PartitionPlan(LayoutPhase.BLOCKED, "the card is in use", keep, change)
    if enable != parts.enabled and parts.changing and not (parts.switchable or destroy):
        return PartitionPlan(LayoutPhase.RESETTING, "the GPU is reset to change its MIG mode", keep, change)
    return PartitionPlan(
        LayoutPhase.PARTITIONING, f"{len(destroy)} to destroy, {len(create)} to create", keep, change
    )


def _best_arrangement(
    parts: Partitioning, counts: dict[str, int], busy: PartsInUse
) -> Sequence[Partition] | None:
    """The arrangement that spares the most that is in use, and then the most that exists."""
    existing = {p.key: p for p in parts.partitions if not p.slices_used}
    if Counter(p.profile.name for p in existing.values()) == counts and existing.keys() >= set(
        busy.placements
    ):
        return list(existing.values())

    def spared(arrangement: Sequence[Partition]) -> tuple[int, int]:
        return sum(p.key in busy.placements for p in arrangement), sum(p.key in existing for p in arrangement)

    return max(geometry.arrangements(parts.profiles, counts), key=spared, default=None)
