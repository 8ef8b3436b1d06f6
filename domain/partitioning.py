from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PartitionProfile:
    """A size of partition."""

    name: str
    id: int
    memory_mib: int
    slices: int
    max_instances: int
    resources: Mapping[str, int]
    starts: Sequence[int] = ()
    """The memory slices at which one can begin."""
    size: int = 0
    """How many of those it takes."""


@dataclass(frozen=True)
class Partition:
    profile: PartitionProfile
    start: int
    uuid: str | None = None
    """None if it is only possible, or half made."""
    ids: Sequence[int] = ()
    """The driver's."""
    slices_used: int | None = None
    """Set if it is one of several devices into which the profile's compute slices were split by hand."""
    nodes: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[int, int]:
        return self.profile.id, self.start

    @property
    def mask(self) -> int:
        return (1 << self.profile.size) - 1 << self.start

    @property
    def name(self) -> str:
        return f"{self.slices_used}c.{self.profile.name}" if self.slices_used else self.profile.name

    def __str__(self) -> str:
        return f"{self.name} at slice {self.start}"


@dataclass(frozen=True)
class PartitionChange:
    """To a card's partitions, in this order."""

    destroy: Sequence[Partition] = ()
    enabled: bool | None = None
    create: Sequence[Partition] = ()
    functions: int | None = None

    def __bool__(self) -> bool:
        return bool(self.destroy or self.create) or (self.enabled, self.functions) != (None, None)

    def __str__(self) -> str:
        parts = [f"destroyed {partition}" for partition in self.destroy]
        parts += [] if self.enabled is None else [f"turned partitioning {'on' if self.enabled else 'off'}"]
        parts += [f"created {partition}" for partition in self.create]
        return ", ".join(parts if self.functions is None else [f"set {self.functions} virtual functions"])


@dataclass(frozen=True)
class Partitioning:
    technology: str
    enabled: bool
    changing: bool = False
    """The other mode was asked for, and waits for a reset."""
    total_slices: int | None = None
    profiles: Sequence[PartitionProfile] = ()
    partitions: Sequence[Partition] = ()
    switchable: bool = False
    """Whether its mode changes without a reset."""
    functions: Sequence[str] = ()
    """The addresses of its virtual ones."""
