"""The half of a vendor that does I/O."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.device_config import GpuSettings, MpsConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.telemetry import Sample
from gpuyard.vendors.hardware.host import Host

EventReporter = Callable[[DriverEvent], None]


@dataclass(frozen=True)
class VendorMetadata:
    """A vendor's part of `gpu_metadata.json`."""

    fields: Mapping[str, Any]
    failed: Sequence[str] = ()
    """The commands that failed, for want of which it says less."""


class MpsDaemons(Protocol):
    """A claim's MPS daemons, one for each `group` of its devices. They run in a pod, apart from the agent."""

    async def start(self, claim: str, group: int, gpus: Sequence[Gpu], mps: MpsConfig) -> None:
        """Returns once it serves."""

    async def stop_all_except(self, claims: Collection[str]) -> None:
        """Stop those of all other claims."""

    def edits(self, claim: str, group: int) -> ContainerEdits: ...


class HardwareBackend(Protocol):
    """One vendor's hardware on one host. The edit methods raise GpuyardError naming what is missing."""

    mps_daemons: MpsDaemons | None

    def __init__(self, host: Host, report: EventReporter | None = None) -> None:
        """`report` is called on the event loop. Without it, nothing is measured or listened for."""

    async def scan(self) -> Sequence[Gpu]:
        """Every card on the bus, in bounded time. A card that cannot be used comes with its `problem`."""

    async def release_driver(self) -> Sequence[Gpu]:
        """The same from the bus alone, with the driver closed and not touched."""

    async def repartition(self, gpu: Gpu, change: PartitionChange) -> Sequence[Gpu]:
        """Make what is not yet made of `change`, which may be empty, and return what `scan` now would."""

    async def apply_settings(self, gpu: Gpu, tuning: GpuSettings) -> None: ...

    async def bind_to_vfio(self, gpu: Gpu) -> Sequence[Gpu]:
        """Bind it to VFIO, or leave it as it was and raise. Returns what `scan` now would."""

    async def rebind_to_host(self, gpu: Gpu, driver: str | None) -> Sequence[Gpu]:
        """The same the other way. With no `driver`, any of the vendor's will do."""

    def samples(self) -> Mapping[str, Sample]:
        """What the last scan measured, by PCI address."""

    def handle_uevent(self, uevent: Mapping[str, str]) -> None:
        """The kernel has announced something about a PCI or DRM device, of any vendor."""

    def shared_edits(self) -> ContainerEdits:
        """What a container needs whichever GPUs it has. Never waits on a driver."""

    def device_edits(self, gpu: Gpu, *, admin: bool) -> ContainerEdits:
        """What a container needs for this GPU. Never waits on a driver."""

    async def collect_metadata(self, gpus: Sequence[Gpu]) -> VendorMetadata | None:
        """In bounded time. None if the driver cannot be asked, or the schema is not for this vendor."""

    async def close(self) -> None:
        """Let go of the driver."""
