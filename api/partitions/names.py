"""A device's name says which part of which card it is, so that an overlap can be told from names alone."""

import re
from dataclasses import dataclass

from gpuyard.api.gpu import Partition

VFIO = "-vfio"

_FORM = re.compile(rf"(.*?)(?:{VFIO}|-share-([0-9]{{1,2}}))?", re.DOTALL)
_NAME = re.compile(r"(.+?)-mig-.+-([0-9]{1,4})-([0-9]{1,2})-([0-9]{1,2})(?:-c([0-9]{1,2}))?")


@dataclass(frozen=True)
class Place:
    card: str
    profile_id: int
    first: int
    last: int
    compute_id: str | None

    @property
    def key(self) -> tuple[int, int]:
        return self.profile_id, self.first


def device_name(card: str, partition: Partition) -> str:
    profile = partition.profile
    slug = re.sub("[^a-z0-9]+", "-", profile.name.lower().replace(".", "", 1))
    split = f"-c{partition.ids[-1]}" if partition.slices_used else ""
    return f"{card}-mig-{slug}-{profile.id}-{partition.start}-{partition.start + profile.size - 1}{split}"


def replicated(name: str, replica: int | None) -> str:
    return name if replica is None else f"{name}-share-{replica}"


def plain(name: str) -> str:
    """That of the device of which it is a share, or the VFIO form."""
    return _parts(name)[0]


def place(name: str) -> Place | None:
    match = _NAME.fullmatch(plain(name)) if "-mig-" in name else None
    return Place(match[1], int(match[2]), int(match[3]), int(match[4]), match[5]) if match else None


def card_of(name: str) -> str:
    return found.card if (found := place(name)) else plain(name)


def overlap(one: str, other: str) -> bool:
    if card_of(one) != card_of(other):
        return False
    (device, share), (other_device, other_share) = _parts(one), _parts(other)
    if device == other_device and share and other_share:
        return share == other_share
    if not ((a := place(one)) and (b := place(other))):
        return True
    side_by_side = a.key == b.key and a.compute_id and b.compute_id and a.compute_id != b.compute_id
    return a.first <= b.last and b.first <= a.last and not side_by_side


def _parts(name: str) -> tuple[str, str | None]:
    match = _FORM.fullmatch(name)
    assert match
    return match[1], match[2]
