"""A GPU's partitions (MIG instances or SR-IOV virtual functions), and changes to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PartitionProfile:
    """A size of partition that a GPU supports, such as `1g.10gb`."""

    name: str
    id: int
    memory_mib: int
    slices: int
    max_instances: int
    resources: Mapping[str, int]
    starts: Sequence[int] = ()
    """The memory slices at which a partition of this profile can begin."""
    size: int = 0
    """How many memory slices a partition of this profile takes."""


@dataclass(frozen=True)
class Partition:
    """A partition that exists, or that could be created at the memory slice `start`."""

    profile: PartitionProfile
    start: int
    uuid: str | None = None
    """None if the partition has not been created, or only in part."""
    ids: Sequence[int] = ()
    """The driver's IDs for it: that of the GPU instance, and then that of the compute instance."""
    slices_used: int | None = None
    """Set if an administrator has split the profile's compute slices among several devices."""
    nodes: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[int, int]:
        return self.profile.id, self.start

    @property
    def mask(self) -> int:
        """A bit for each memory slice that the partition takes."""
        return ((1 << self.profile.size) - 1) << self.start

    @property
    def name(self) -> str:
        return f"{self.slices_used}c.{self.profile.name}" if self.slices_used else self.profile.name

    def __str__(self) -> str:
        return f"{self.name} at slice {self.start}"


@dataclass(frozen=True)
class PartitionChange:
    """A change to a GPU's partitions. Its fields are applied in the order in which they are declared."""

    destroy: Sequence[Partition] = ()
    enabled: bool | None = None
    """Whether to turn partitioning on or off. None leaves the mode as it is."""
    create: Sequence[Partition] = ()
    functions: int | None = None
    """The number of virtual functions to set."""

    def __bool__(self) -> bool:
        return bool(self.destroy or self.create) or (self.enabled, self.functions) != (None, None)

    def __str__(self) -> str:
        if self.functions is not None:
            return f"set {self.functions} virtual functions"
        steps = [f"destroyed {partition}" for partition in self.destroy]
        if self.enabled is not None:
            steps.append(f"turned partitioning {'on' if self.enabled else 'off'}")
        steps += [f"created {partition}" for partition in self.create]
        return ", ".join(steps)


@dataclass(frozen=True)
class Partitioning:
    """How a GPU can be partitioned, and how it is partitioned now."""

    technology: str
    enabled: bool
    changing: bool = False
    """Whether the other mode has been requested, and is waiting for a reset of the GPU."""
    total_slices: int | None = None
    profiles: Sequence[PartitionProfile] = ()
    partitions: Sequence[Partition] = ()
    switchable: bool = False
    """Whether the mode can be changed without a reset."""
    functions: Sequence[str] = ()
    """The PCI addresses of the GPU's virtual functions."""
