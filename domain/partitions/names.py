"""A device's name says which part of which card it is, so that an overlap can be told from names alone."""

import re
from dataclasses import dataclass

from gpuyard.domain.partitioning import Partition

VFIO_SUFFIX = "-vfio"

_VARIANT = re.compile(rf"(.*?)(?:{VFIO_SUFFIX}|-share-([0-9]{{1,2}}))?", re.DOTALL)
_MIG_NAME = re.compile(r"(.+?)-mig-.+-([0-9]{1,4})-([0-9]{1,2})-([0-9]{1,2})(?:-c([0-9]{1,2}))?")


@dataclass(frozen=True)
class MigPlacement:
    gpu_name: str
    profile_id: int
    first_slice: int
    last_slice: int
    compute_id: str | None

    @property
    def key(self) -> tuple[int, int]:
        return self.profile_id, self.first_slice


def device_name(card: str, partition: Partition) -> str:
    profile = partition.profile
    slug = re.sub("[^a-z0-9]+", "-", profile.name.lower().replace(".", "", 1))
    split = f"-c{partition.ids[-1]}" if partition.slices_used else ""
    return f"{card}-mig-{slug}-{profile.id}-{partition.start}-{partition.start + profile.size - 1}{split}"


def replica_name(name: str, replica: int | None) -> str:
    return name if replica is None else f"{name}-share-{replica}"


def base_name(name: str) -> str:
    """That of the device of which it is a share, or the VFIO form."""
    return _base_and_replica(name)[0]


def mig_placement(name: str) -> MigPlacement | None:
    match = _MIG_NAME.fullmatch(base_name(name)) if "-mig-" in name else None
    return MigPlacement(match[1], int(match[2]), int(match[3]), int(match[4]), match[5]) if match else None


def gpu_name_of(name: str) -> str:
    return found.gpu_name if (found := mig_placement(name)) else base_name(name)


def overlap(one: str, other: str) -> bool:
    if gpu_name_of(one) != gpu_name_of(other):
        return False
    (device, share), (other_device, other_share) = _base_and_replica(one), _base_and_replica(other)
    if device == other_device and share and other_share:
        return share == other_share
    if not ((a := mig_placement(one)) and (b := mig_placement(other))):
        return True
    side_by_side = a.key == b.key and a.compute_id and b.compute_id and a.compute_id != b.compute_id
    return a.first_slice <= b.last_slice and b.first_slice <= a.last_slice and not side_by_side


def _base_and_replica(name: str) -> tuple[str, str | None]:
    match = _VARIANT.fullmatch(name)
    assert match
    return match[1], match[2]
