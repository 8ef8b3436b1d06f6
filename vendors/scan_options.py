"""An optional part of a vendor's adapter: scans that ask less of the driver."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.backend import ScanOptions as ScanOptions


@runtime_checkable
class AdapterWithScanOptions(Protocol):
    async def scan_with(self, options: ScanOptions) -> Sequence[Gpu]:
        """With the default options this is `scan`."""
