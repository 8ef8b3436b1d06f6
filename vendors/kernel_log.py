"""Finds what the kernel's log says of any vendor's GPUs. The agent and `gpuyard diagnose` share this."""

from collections.abc import Sequence

from gpuyard.domain.kernel_log.events import LogEvent
from gpuyard.domain.kernel_log.pcie import PcieParser
from gpuyard.vendors import registry


class KernelLogParser:
    """Reads one boot's records in order."""

    def __init__(self) -> None:
        parsers = (profile.kernel_log_parser() for profile in registry.vendor_profiles().values())
        self._vendors = [parser for parser in parsers if parser]
        self._pcie = PcieParser()
        self.prefixes = tuple(prefix for parser in self._vendors for prefix in parser.prefixes)
        """How the lines of the GPUs' drivers begin."""
        self.kernel_drivers = tuple(driver for parser in self._vendors for driver in parser.kernel_drivers)

    def parse(self, text: str, seconds: float) -> Sequence[LogEvent]:
        """`text` is a whole record of the kernel's own, and `seconds` is its time on any clock."""
        for parser in self._vendors:
            if text.startswith(parser.prefixes) and (found := parser.parse(text, seconds)):
                return found
        return self._pcie.parse(text, seconds)
