"""An optional part of a vendor's adapter: scans that ask less of the driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from gpuyard.domain.gpu import Gpu


@dataclass(frozen=True)
class ScanOptions:
    measuring: bool = True
    """Without it a card keeps its last sample, unless it is new or has been failing."""
    observing: bool = False
    """Another stack looks after the driver, so the scan loads no module and leaves nothing open."""


@runtime_checkable
class AdapterWithScanOptions(Protocol):
    async def scan_with(self, options: ScanOptions) -> Sequence[Gpu]:
        """With the default options this is `scan`."""
