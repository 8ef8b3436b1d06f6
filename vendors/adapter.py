"""The half of a vendor that does I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gpuyard.api.edits import Edits
from gpuyard.api.gpu import Gpu
from gpuyard.vendors.host import Host


@dataclass(frozen=True)
class Metadata:
    """A vendor's part of `gpu_metadata.json`."""

    fields: Mapping[str, Any]
    failed: Sequence[str] = ()
    """The commands that failed, for want of which it says less."""


class Adapter(Protocol):
    """One vendor's hardware on one host. The edit methods raise GpuyardError naming what is missing."""

    def __init__(self, host: Host) -> None: ...

    async def scan(self) -> Sequence[Gpu]:
        """Every card on the bus, in bounded time. A card that cannot be used comes with its `problem`."""

    def shared_edits(self) -> Edits:
        """What a container needs whichever GPUs it has. Never waits on a driver."""

    def device_edits(self, gpu: Gpu, *, admin: bool) -> Edits:
        """What a container needs for this GPU. Never waits on a driver."""

    async def metadata(self, gpus: Sequence[Gpu]) -> Metadata | None:
        """In bounded time. None if the driver cannot be asked, or the schema is not for this vendor."""

    async def close(self) -> None:
        """Let go of the driver."""
