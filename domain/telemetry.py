"""What a GPU measures, in base units. What it cannot report is absent."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import HealthFault


class Measure(StrEnum):
    # From 0 to 1.
    BUSY = auto()
    MEMORY_BUSY = auto()
    ENCODER_BUSY = auto()
    DECODER_BUSY = auto()
    # Bytes.
    MEMORY_USED = auto()
    MEMORY_FREE = auto()
    MEMORY_RESERVED = auto()
    LINK_SENT = auto()
    LINK_RECEIVED = auto()
    # Bytes a second.
    PCIE_SENDING = auto()
    PCIE_RECEIVING = auto()
    LINK_THROUGHPUT = auto()  # Both directions together.
    # Degrees Celsius, watts, joules, hertz and seconds.
    CORE_TEMPERATURE = auto()
    MEMORY_TEMPERATURE = auto()
    CORE_TEMPERATURE_LIMIT = auto()  # From there on, the card slows down to protect itself.
    MEMORY_TEMPERATURE_LIMIT = auto()  # The highest that the card allows.
    POWER = auto()
    POWER_LIMIT = auto()
    ENERGY = auto()
    CORE_CLOCK = auto()
    CORE_CLOCK_REQUESTED = auto()
    CORE_CLOCK_LIMIT = auto()
    MEMORY_CLOCK = auto()
    POWER_THROTTLED_FOR = auto()
    HEAT_THROTTLED_FOR = auto()
    # Counts since the last reset.
    ECC_CORRECTED = auto()
    ECC_UNCORRECTED = auto()
    PCIE_REPLAYS = auto()
    LINK_FLIT_ERRORS = auto()
    LINK_DATA_ERRORS = auto()
    LINK_REPLAYS = auto()
    LINK_RECOVERIES = auto()
    # Counts over the card's life.
    ECC_CORRECTED_EVER = auto()
    ECC_UNCORRECTED_EVER = auto()
    ROWS_REMAPPED_CORRECTED = auto()
    ROWS_REMAPPED_UNCORRECTED = auto()
    PAGES_RETIRED_CORRECTED = auto()
    PAGES_RETIRED_UNCORRECTED = auto()
    # 0 or 1.
    POWER_THROTTLED = auto()
    HEAT_THROTTLED = auto()
    OTHERWISE_THROTTLED = auto()
    REMAP_PENDING = auto()
    REMAP_FAILED = auto()
    RETIREMENT_PENDING = auto()
    RESET_WANTED = auto()
    RECOVERY_WANTED = auto()
    SURVIVABILITY = auto()
    ASLEEP = auto()
    XIDS_WATCHED = auto()


@dataclass(frozen=True)
class Sample:
    time: float
    """On the monotonic clock, from before the card was asked."""
    values: Mapping[str, float]
    """By Measure."""
    details: Mapping[str, str] = field(default_factory=dict)
    """Facts that only this vendor's dialect reads."""


@dataclass(frozen=True, order=True)
class GpuContainer:
    """A container that has a GPU. What is not known is empty."""

    namespace: str
    pod: str
    container: str
    pod_uid: str
    resource: str
    """A DRA driver's name, or a device plugin's resource name."""
    device: str
    claim: str


@dataclass(frozen=True)
class GpuReport:
    """All that the metrics say of one GPU."""

    node: str
    gpu: Gpu
    sample: Sample
    faults: Sequence[HealthFault]
    last_xid: int | None
    """That of its newest fault, or else an application's of the last few minutes."""
    containers: Sequence[GpuContainer]


class Family(NamedTuple):
    name: str
    kind: Literal["gauge", "counter", "histogram"]
    help: str


@dataclass(frozen=True)
class Distribution:
    bounds: tuple[float, ...]
    counts: tuple[int, ...] = ()
    sum: float = 0

    @property
    def buckets(self) -> tuple[int, ...]:
        """How many were up to each bound and above the one before, then how many were above them all."""
        return self.counts or (0,) * (len(self.bounds) + 1)

    def with_(self, value: float) -> "Distribution":
        (counts := list(self.buckets))[bisect_left(self.bounds, value)] += 1
        return Distribution(self.bounds, tuple(counts), self.sum + value)


Series = tuple[Family, Mapping[str, str], float | Distribution]
