"""The half of a vendor that does I/O."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gpuyard.api.configs import Mps, Tuning
from gpuyard.api.edits import Edits
from gpuyard.api.gpu import Change, Gpu
from gpuyard.api.health import Incident
from gpuyard.api.telemetry import Sample
from gpuyard.vendors.host import Host

Reporter = Callable[[Incident], None]


@dataclass(frozen=True)
class Metadata:
    """A vendor's part of `gpu_metadata.json`."""

    fields: Mapping[str, Any]
    failed: Sequence[str] = ()
    """The commands that failed, for want of which it says less."""


class Multiplexer(Protocol):
    """A claim's MPS daemons, one for each `group` of its devices. They run in a pod, apart from the agent."""

    async def start(self, claim: str, group: int, gpus: Sequence[Gpu], mps: Mps) -> None:
        """Returns once it serves."""

    async def keep(self, claims: Collection[str]) -> None:
        """Stop those of all other claims."""

    def edits(self, claim: str, group: int) -> Edits: ...


class Adapter(Protocol):
    """One vendor's hardware on one host. The edit methods raise GpuyardError naming what is missing."""

    multiplexer: Multiplexer | None

    def __init__(self, host: Host, report: Reporter | None = None) -> None:
        """`report` is called on the event loop. Without it, nothing is measured or listened for."""

    async def scan(self) -> Sequence[Gpu]:
        """Every card on the bus, in bounded time. A card that cannot be used comes with its `problem`."""

    async def let_go(self) -> Sequence[Gpu]:
        """The same from the bus alone, with the driver closed and not touched."""

    async def reshape(self, gpu: Gpu, change: Change) -> Sequence[Gpu]:
        """Make what is not yet made of `change`, which may be empty, and return what `scan` now would."""

    async def tune(self, gpu: Gpu, tuning: Tuning) -> None: ...

    async def pass_through(self, gpu: Gpu) -> Sequence[Gpu]:
        """Bind it to VFIO, or leave it as it was and raise. Returns what `scan` now would."""

    async def take_back(self, gpu: Gpu, driver: str | None) -> Sequence[Gpu]:
        """The same the other way. With no `driver`, any of the vendor's will do."""

    def samples(self) -> Mapping[str, Sample]:
        """What the last scan measured, by PCI address."""

    def notice(self, uevent: Mapping[str, str]) -> None:
        """The kernel has announced something about a PCI or DRM device, of any vendor."""

    def shared_edits(self) -> Edits:
        """What a container needs whichever GPUs it has. Never waits on a driver."""

    def device_edits(self, gpu: Gpu, *, admin: bool) -> Edits:
        """What a container needs for this GPU. Never waits on a driver."""

    async def metadata(self, gpus: Sequence[Gpu]) -> Metadata | None:
        """In bounded time. None if the driver cannot be asked, or the schema is not for this vendor."""

    async def close(self) -> None:
        """Let go of the driver."""
