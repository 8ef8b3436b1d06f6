"""Plans the smallest change that gives a GPU its desired layout."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition, PartitionChange, Partitioning
from gpuyard.domain.partitions import geometry
from gpuyard.domain.partitions.layouts import SRIOV, DesiredLayout

FAILING = "Failing"
"""The status shows this in place of a phase while the driver refuses the change."""
MODE_CHANGE_PENDING = "ModeChangePending"
"""The status shows this in place of a phase while the reset that would change the MIG mode is failing."""


class LayoutPhase(StrEnum):
    SETTLED = "Settled"
    IMPOSSIBLE = "Impossible"
    BLOCKED = "Blocked"
    PARTITIONING = "Partitioning"
    RESETTING = "Resetting"


@dataclass(frozen=True)
class PartsInUse:
    """The parts of one GPU that pods are using."""

    whole: bool = False
    """Whether a pod uses the GPU itself, one of its virtual functions, or an unidentified part of it."""
    placements: Collection[tuple[int, int]] = ()
    """MIG instances, by profile ID and first slice. After a reboot, one may not exist yet."""


@dataclass(frozen=True)
class PartitionPlan:
    phase: LayoutPhase
    message: str = ""
    keep: Sequence[Partition] = ()
    change: PartitionChange = PartitionChange()  # noqa: RUF009 - it is immutable
    blocked: Sequence[Partition] = ()

    @property
    def is_final(self) -> bool:
        """Whether no change is to come, so that the GPU is advertised as it is."""
        return self.phase in (LayoutPhase.SETTLED, LayoutPhase.IMPOSSIBLE)


def plan(gpu: Gpu, desired: DesiredLayout, in_use: PartsInUse) -> PartitionPlan:
    current = gpu.partitioning
    if desired.error and desired.source_pending:
        return PartitionPlan(LayoutPhase.BLOCKED, desired.error, [p for p in gpu.partitions if p.uuid])
    if desired.error:
        return _impossible(desired.error)
    if desired.sharing and not desired.sharing.replicas(gpu.memory_mib):
        return _impossible("this GPU's memory is unknown; share it by count")
    if desired.passthrough and gpu.vfio_obstacle and not desired.functions:
        return _impossible(gpu.vfio_obstacle)
    if desired.keeps_partitions or not (current or desired.technology):
        return PartitionPlan(LayoutPhase.SETTLED, keep=current.partitions if current else ())
    if not current or desired.technology not in (None, current.technology):
        return _impossible(f"this GPU has no {desired.technology}")
    if current.technology == SRIOV:
        return _plan_virtual_functions(current, desired.functions, in_use)
    return _plan_mig_instances(current, desired, in_use)


def _impossible(message: str) -> PartitionPlan:
    return PartitionPlan(LayoutPhase.IMPOSSIBLE, message)


def _plan_virtual_functions(current: Partitioning, wanted: int, in_use: PartsInUse) -> PartitionPlan:
    if wanted > (current.total_slices or 0):
        return _impossible(f"this GPU has {current.total_slices} virtual functions at most")
    if wanted == len(current.functions):
        return PartitionPlan(LayoutPhase.SETTLED)
    change = PartitionChange(functions=wanted)
    if in_use.whole:
        message = "the GPU or one of its virtual functions is in use"
        return PartitionPlan(LayoutPhase.BLOCKED, message, change=change)
    message = f"going from {len(current.functions)} to {wanted} virtual functions"
    return PartitionPlan(LayoutPhase.PARTITIONING, message, change=change)


def _plan_mig_instances(current: Partitioning, desired: DesiredLayout, in_use: PartsInUse) -> PartitionPlan:
    known_profiles = [profile.name for profile in current.profiles]
    counts = {name: count for name, count in desired.profiles.items() if count}
    if not (known_profiles or current.enabled):  # Some drivers list their profiles only once MIG is on.
        counts = {}
    if unknown := counts.keys() - set(known_profiles):
        return _impossible(f"this GPU has no profile {min(unknown)}; it has {', '.join(known_profiles)}")
    target = _best_arrangement(current, counts, in_use)
    if target is None:
        asked = ", ".join(f"{count} of {name}" for name, count in counts.items())
        return _impossible(f"{asked} do not fit on this GPU")

    target_keys = {partition.key for partition in target}
    keep = [p for p in current.partitions if p.key in target_keys and p.uuid and not p.slices_used]
    kept_keys = {partition.key for partition in keep}
    destroy = [p for p in current.partitions if p.key not in target_keys or p.slices_used]
    create = [partition for partition in target if partition.key not in kept_keys]
    wants_mig = desired.technology is not None
    mode_differs = wants_mig != current.enabled
    change = PartitionChange(destroy, wants_mig if mode_differs or current.changing else None, create)
    if not change:
        return PartitionPlan(LayoutPhase.SETTLED, keep=keep)

    blocked = [partition for partition in destroy if in_use.whole or partition.key in in_use.placements]
    if blocked:
        message = f"in use: {', '.join(map(str, blocked))}"
        return PartitionPlan(LayoutPhase.BLOCKED, message, keep, change, blocked)
    if in_use.whole or not target_keys.issuperset(in_use.placements):
        return PartitionPlan(LayoutPhase.BLOCKED, "the GPU is in use", keep, change)
    if mode_differs and current.changing and not (current.switchable or destroy):
        return PartitionPlan(LayoutPhase.RESETTING, "the GPU is reset to change its MIG mode", keep, change)
    message = f"{len(destroy)} to destroy, {len(create)} to create"
    return PartitionPlan(LayoutPhase.PARTITIONING, message, keep, change)


def _best_arrangement(
    current: Partitioning, counts: dict[str, int], in_use: PartsInUse
) -> Sequence[Partition] | None:
    """Return the arrangement that keeps the most partitions in use, and then the most that exist."""
    existing = {partition.key: partition for partition in current.partitions if not partition.slices_used}
    existing_counts = Counter(partition.profile.name for partition in existing.values())
    if existing_counts == counts and existing.keys() >= set(in_use.placements):
        return list(existing.values())

    def partitions_kept(arrangement: Sequence[Partition]) -> tuple[int, int]:
        kept_in_use = sum(partition.key in in_use.placements for partition in arrangement)
        kept_existing = sum(partition.key in existing for partition in arrangement)
        return kept_in_use, kept_existing

    return max(geometry.arrangements(current.profiles, counts), key=partitions_kept, default=None)
