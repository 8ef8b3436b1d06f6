"""Builds and parses device names.

A name says which part of which GPU the device is, so two devices can be checked for overlap by name alone.
"""

import re
from dataclasses import dataclass

from gpuyard.domain.partitioning import Partition

VFIO_SUFFIX = "-vfio"

_VARIANT = re.compile(rf"(.*?)(?:{VFIO_SUFFIX}|-share-([0-9]{{1,3}}))?", re.DOTALL)
_MIG_NAME = re.compile(r"(.+?)-mig-.+-([0-9]{1,4})-([0-9]{1,2})-([0-9]{1,2})(?:-c([0-9]{1,2}))?")


@dataclass(frozen=True)
class MigPlacement:
    """The position of a MIG instance, as its device name gives it."""

    gpu_name: str
    profile_id: int
    first_slice: int
    last_slice: int
    compute_id: str | None
    """The compute instance, if it fills only a part of its GPU instance."""

    @property
    def key(self) -> tuple[int, int]:
        return self.profile_id, self.first_slice


def device_name(gpu_name: str, partition: Partition) -> str:
    profile = partition.profile
    slug = re.sub("[^a-z0-9]+", "-", profile.name.lower().replace(".", "", 1))
    last_slice = partition.start + profile.size - 1
    compute_suffix = f"-c{partition.ids[-1]}" if partition.slices_used else ""
    return f"{gpu_name}-mig-{slug}-{profile.id}-{partition.start}-{last_slice}{compute_suffix}"


def replica_name(name: str, replica: int | None) -> str:
    return name if replica is None else f"{name}-share-{replica}"


def is_replica_name(name: str) -> bool:
    return "-share-" in name


def base_name(name: str) -> str:
    """Return the name without the suffix of a replica or of a VFIO device."""
    return _base_and_replica(name)[0]


def mig_placement(name: str) -> MigPlacement | None:
    """Return None unless the name is that of a MIG instance."""
    match = _MIG_NAME.fullmatch(base_name(name)) if "-mig-" in name else None
    return MigPlacement(match[1], int(match[2]), int(match[3]), int(match[4]), match[5]) if match else None


def gpu_name_of(name: str) -> str:
    """Return the device name of the whole GPU."""
    placement = mig_placement(name)
    return placement.gpu_name if placement else base_name(name)


def overlap(one: str, other: str) -> bool:
    """Return whether the two devices use the same hardware, so that only one may be allocated."""
    if gpu_name_of(one) != gpu_name_of(other):
        return False
    base, replica = _base_and_replica(one)
    other_base, other_replica = _base_and_replica(other)
    if base == other_base and replica and other_replica:
        return replica == other_replica
    first = mig_placement(one)
    second = mig_placement(other)
    if not (first and second):
        return True
    if first.key == second.key and first.compute_id and second.compute_id:
        return first.compute_id == second.compute_id
    return first.first_slice <= second.last_slice and second.first_slice <= first.last_slice


def _base_and_replica(name: str) -> tuple[str, str | None]:
    match = _VARIANT.fullmatch(name)
    assert match
    return match[1], match[2]
