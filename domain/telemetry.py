"""A GPU's measurements, in base units and for any vendor. One that the GPU cannot report is absent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import HealthFault
from gpuyard.domain.links import PcieReading, RdmaReading


class Measure(StrEnum):
    # These are ratios, from 0 to 1.
    BUSY = auto()
    MEMORY_BUSY = auto()
    ENCODER_BUSY = auto()
    DECODER_BUSY = auto()
    # These are ratios too, from the activity counters. Each is a mean over the time between two samples.
    ENGINE_ACTIVE = auto()  # Any compute or graphics work ran. A partition has this in place of BUSY.
    SM_ACTIVE = auto()
    SM_OCCUPANCY = auto()
    TENSOR_ACTIVE = auto()
    DRAM_ACTIVE = auto()
    FP64_ACTIVE = auto()
    FP32_ACTIVE = auto()
    FP16_ACTIVE = auto()
    # These are in bytes.
    MEMORY_USED = auto()
    MEMORY_FREE = auto()
    MEMORY_RESERVED = auto()
    LINK_SENT = auto()
    LINK_RECEIVED = auto()
    # These are in bytes a second.
    PCIE_SENDING = auto()
    PCIE_RECEIVING = auto()
    LINK_SENDING = auto()
    LINK_RECEIVING = auto()
    LINK_THROUGHPUT = auto()  # This is for both directions together.
    # These are in degrees Celsius, watts, joules, hertz and seconds.
    CORE_TEMPERATURE = auto()
    MEMORY_TEMPERATURE = auto()
    CORE_TEMPERATURE_LIMIT = auto()  # From this temperature on, the GPU slows down to protect itself.
    MEMORY_TEMPERATURE_LIMIT = auto()  # This is the highest that the GPU allows.
    POWER = auto()
    POWER_LIMIT = auto()
    ENERGY = auto()
    CORE_CLOCK = auto()
    CORE_CLOCK_REQUESTED = auto()
    CORE_CLOCK_LIMIT = auto()
    MEMORY_CLOCK = auto()
    POWER_THROTTLED_FOR = auto()
    HEAT_THROTTLED_FOR = auto()
    HARDWARE_SLOWED_FOR = auto()
    POWER_BRAKED_FOR = auto()
    # This is the number of NVLinks that are up, or asleep to save power.
    LINKS_UP = auto()
    # This is 0, or NVML's number for what is wrong with the fabric's configuration.
    FABRIC_MISCONFIGURED = auto()
    # These are counts since the GPU's last reset.
    ECC_CORRECTED = auto()
    ECC_UNCORRECTED = auto()
    PCIE_REPLAYS = auto()
    LINK_FLIT_ERRORS = auto()
    LINK_DATA_ERRORS = auto()
    LINK_REPLAYS = auto()
    LINK_RECOVERIES = auto()
    # These are counts over the GPU's life.
    ECC_CORRECTED_EVER = auto()
    ECC_UNCORRECTED_EVER = auto()
    ROWS_REMAPPED_CORRECTED = auto()
    ROWS_REMAPPED_UNCORRECTED = auto()
    PAGES_RETIRED_CORRECTED = auto()
    PAGES_RETIRED_UNCORRECTED = auto()
    # These are 0 or 1.
    POWER_THROTTLED = auto()
    HEAT_THROTTLED = auto()
    OTHERWISE_THROTTLED = auto()
    HARDWARE_SLOWED = auto()  # The hardware cuts the clock, for any cause but the power brake.
    POWER_BRAKED = auto()
    REMAP_PENDING = auto()
    REMAP_FAILED = auto()
    RETIREMENT_PENDING = auto()
    REPAIR_PENDING = auto()  # A spare memory channel or group of cores takes over at the next reset.
    SRAM_THRESHOLD_EXCEEDED = auto()
    FABRIC_UNHEALTHY = auto()
    FABRIC_LIMITED = auto()
    FABRIC_BANDWIDTH_DEGRADED = auto()
    FABRIC_ROUTE_RECOVERING = auto()
    FABRIC_ROUTE_UNHEALTHY = auto()
    FABRIC_TIMEOUT_RECOVERING = auto()
    RESET_WANTED = auto()
    REBOOT_WANTED = auto()  # The driver says that only a reboot will do. RESET_WANTED is then 1 too.
    RECOVERY_WANTED = auto()
    SURVIVABILITY = auto()
    ASLEEP = auto()
    XIDS_WATCHED = auto()


@dataclass(frozen=True)
class Sample:
    time: float
    """When the GPU was asked, on the monotonic clock."""
    values: Mapping[str, float]
    """The measurements, by `Measure`."""
    details: Mapping[str, str] = field(default_factory=dict)
    """Facts that only this vendor's profile reads."""
    pcie: PcieReading | None = None
    """This and `rdma` are read less often than `values`, and also while the driver does not answer."""
    rdma: RdmaReading | None = None
    partitions: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    """The memory and the activity of each partition, by the first of its IDs. A ratio is of the partition."""

    def mean_activity(self, weights: Mapping[int, float]) -> float | None:
        """Return the weighted mean of how busy these partitions are, or None unless that is known of all."""
        busy = 0.0
        for partition, weight in weights.items():
            ratio = self.partitions.get(partition, {}).get(Measure.ENGINE_ACTIVE)
            if ratio is None:
                return None
            busy += ratio * weight
        return busy / total if (total := sum(weights.values())) else None


def partition_sizes(gpu: Gpu) -> dict[int, float]:
    """Return each measurable partition's fraction of the GPU's compute slices, by the first of its IDs."""
    total = gpu.partitioning and gpu.partitioning.total_slices
    return {part.ids[0]: part.profile.slices / total for part in gpu.partitions if total and part.uuid}


def gpu_utilization(gpu: Gpu, sample: Sample) -> float | None:
    """Return how busy the GPU is. If it is partitioned, the slices that no partition has count as idle."""
    sizes = partition_sizes(gpu)
    mean = sample.mean_activity(sizes)
    return sample.values.get(Measure.BUSY) if mean is None else min(mean * sum(sizes.values()), 1)


@dataclass(frozen=True, order=True)
class GpuContainer:
    """A container that has a GPU. A field that is unknown is empty."""

    namespace: str
    pod: str
    container: str
    pod_uid: str
    resource: str
    """A DRA driver's name, or a device plugin's resource name."""
    device: str
    claim: str
    partition_uuid: str = ""


@dataclass(frozen=True)
class PartitionReport:
    """A MIG GPU instance. If it is split into compute instances, they are measured together."""

    id: int
    profile: str
    size: float | None
    """Its fraction of the GPU's compute slices."""
    values: Mapping[str, float]
    last_xid: int | None
    """Like the GPU's, but never one that concerns only another partition."""
    containers: Sequence[GpuContainer]


@dataclass(frozen=True)
class GpuReport:
    """What a vendor's profile is given to make one GPU's metrics from."""

    node: str
    gpu: Gpu
    sample: Sample
    faults: Sequence[HealthFault]
    last_xid: int | None
    """The Xid of the GPU's newest fault, or else one that an application caused in the last few minutes."""
    containers: Sequence[GpuContainer]
    """This is empty for a scrape that may not see the names of pods."""
    partitions: Sequence[PartitionReport] = ()
