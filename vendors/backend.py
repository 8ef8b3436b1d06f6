"""`HardwareBackend`: the half of a vendor that does I/O on a node. Only node-side programs create one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.device_config import GpuSettings, MpsConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.telemetry import Sample
from gpuyard.vendors.hardware.host import Host

EventReporter = Callable[[DriverEvent], None]


@dataclass(frozen=True)
class ScanOptions:
    """Ways to make a scan ask less of the driver."""

    measuring: bool = True
    """Whether to read the sensors. Otherwise a GPU keeps its last sample, unless it is new or failing."""
    observing: bool = False
    """Whether another GPU stack manages the driver. The scan then loads no module and leaves nothing open."""


FULL_SCAN = ScanOptions()


@dataclass(frozen=True)
class VendorMetadata:
    """A vendor's part of `gpu_metadata.json`, the file from which NVSentinel learns a node's GPUs."""

    fields: Mapping[str, Any]
    failed: Sequence[str] = ()
    """The commands that failed. What they would have told is missing from `fields`."""


class MpsDaemons(Protocol):
    """Controls the Multi-Process Service daemons of claims, which run in a pod beside the agent.

    A claim, given by its UID, has one daemon for each numbered group of its devices.
    """

    async def start(self, claim: str, group: int, gpus: Sequence[Gpu], mps: MpsConfig) -> None:
        """Start the group's daemon, and return once it serves clients."""

    async def stop_all_except(self, claims: Collection[str]) -> None:
        """Stop the daemons of every claim that is not in `claims`."""

    def edits(self, claim: str, group: int) -> ContainerEdits:
        """Return what a client container needs to reach the group's daemon."""

    def pod_edits(self, claim: str, groups: Mapping[int, Sequence[Gpu]]) -> ContainerEdits:
        """Return the devices and folders that the daemons' own pod needs."""

    async def wait_for_orders(self, claim: str) -> None:
        """Return once `start` has been called for the claim, or raise GpuyardError."""


class HardwareBackend(ABC):
    """One vendor's GPUs on one host.

    A vendor implements `scan`, `release_driver` and `device_edits`. Everything else has a default, which
    suits GPUs that lack the feature. Methods raise GpuyardError, and every call into a driver has a deadline.
    """

    mps_daemons: MpsDaemons | None = None
    """None if the vendor has no Multi-Process Service."""
    can_reset: bool = False
    """Whether `reset` is implemented."""

    def __init__(self, host: Host, report: EventReporter | None = None) -> None:
        """`report` is called on the event loop. Without it, no sensor is read and no event is watched for."""
        self._host = host
        self._report = report

    @abstractmethod
    async def scan(self, options: ScanOptions = FULL_SCAN) -> Sequence[Gpu]:
        """Return all of the vendor's GPUs on the PCI bus. One that cannot be used has its `problem` set."""

    @abstractmethod
    async def release_driver(self) -> Sequence[Gpu]:
        """Close the driver so that it can be replaced, and list the GPUs from the PCI bus alone.

        Each GPU has the problem `RELEASED`. The driver stays closed until the next scan.
        """

    @abstractmethod
    def device_edits(self, gpu: Gpu, *, admin: bool) -> ContainerEdits:
        """Return what a container needs for this GPU, or raise what is missing. Never wait for a driver."""

    def shared_edits(self) -> ContainerEdits:
        """Return what a container needs whichever GPUs it has. Never wait for a driver.

        By default that is nothing, because the workload's image brings its own user-space driver.
        """
        return ContainerEdits()

    def samples(self) -> Mapping[str, Sample]:
        """Return what the last scan measured, by PCI address."""
        return {}

    def handle_uevent(self, uevent: Mapping[str, str]) -> None:  # noqa: B027 - overriding it is optional
        """Look at a kernel event about a PCI or DRM device, which may be of another vendor."""

    async def repartition(self, gpu: Gpu, change: PartitionChange) -> Sequence[Gpu]:
        """Apply what is not yet applied of `change`, and return the GPUs as `scan` would now find them.

        An empty change only reads the GPU again.
        """
        if change:
            raise _unsupported(gpu, "be partitioned")
        return await self.scan()

    async def apply_settings(self, gpu: Gpu, settings: GpuSettings) -> None:
        """Set the GPU's time slice and compute mode."""
        raise _unsupported(gpu, "have a time slice or a compute mode set")

    async def bind_to_vfio(self, gpu: Gpu) -> Sequence[Gpu]:
        """Bind the GPU to VFIO, and return the GPUs as `scan` would. On failure, leave the GPU as it was."""
        raise _unsupported(gpu, "be bound to VFIO")

    async def rebind_to_host(self, gpu: Gpu, driver: str | None) -> Sequence[Gpu]:
        """Undo `bind_to_vfio`. With no `driver`, bind any of the vendor's kernel drivers."""
        raise _unsupported(gpu, "be unbound from VFIO")

    async def reset(self, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        """Reset these GPUs together, and return all GPUs as `scan` would now find them.

        Some GPUs change their partitioning mode only at a reset. If a process has one of them open, raise
        and leave that process running.
        """
        raise _unsupported(gpus[0], "be reset by the agent")

    async def collect_metadata(self, gpus: Sequence[Gpu]) -> VendorMetadata | None:
        """Return the vendor's part of `gpu_metadata.json`, or None if it has none or the driver is down."""
        return None

    async def close(self) -> None:  # noqa: B027 - overriding it is optional
        """Close whatever is kept open between scans."""


def _unsupported(gpu: Gpu, action: str) -> GpuyardError:
    return GpuyardError(f"{gpu.address} cannot {action}: gpuyard does not support that for {gpu.vendor} GPUs")
