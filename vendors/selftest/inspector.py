"""`Inspector`: what `gpuyard selftest` needs from a vendor in addition to its `HardwareBackend`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.validation_stages import StageSkipped
from gpuyard.vendors.backend import HardwareBackend
from gpuyard.vendors.hardware.host import Host, resolve

if TYPE_CHECKING:  # A bundle contains findings, so its module imports this one.
    from gpuyard.vendors.selftest.bundle import Bundle

Facts = Mapping[str, object]
"""The properties of a GPU that do not change over time, by a name for people. An unknown one is None."""


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    WARNING = "warning"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    """The result of one check of the selftest."""

    vendor: str | None
    check: str
    gpu: str | None
    """The PCI address, if the check concerns one GPU."""
    result: Outcome
    message: str


@dataclass(frozen=True)
class ToolReading:
    """What the vendor's command-line tool reports about one GPU."""

    facts: Facts = field(default_factory=dict)
    memory_mib: int | None = None
    values: Mapping[str, float] = field(default_factory=dict)
    """The sensors' values, by Measure."""
    problem: str | None = None
    """Why the tool could not read the GPU."""


class Inspector:
    """Lets the selftest compare gpuyard's view of the GPUs with that of the vendor's own tool.

    An inspector changes nothing on the host. This base class serves for a vendor that has no such tool.
    """

    tool: str = "the vendor's tool"
    reads_same_interface: bool = False
    """Whether the tool uses the driver interface that we use, so that a fact which we lack is a failure."""
    memory_tolerance: float = 0.0
    """The fraction by which the tool's figure for a GPU's memory may differ from ours."""

    def __init__(self, host: Host, backend: HardwareBackend) -> None:
        self._host = host

    async def query_tool(self) -> Mapping[str, ToolReading]:
        """Run the tool with a deadline, and return its readings by PCI address.

        Raise StageSkipped if the tool is optional and absent, and GpuyardError if it fails.
        """
        raise StageSkipped("gpuyard knows no tool of this vendor to compare with")

    def facts(self, gpu: Gpu) -> Facts:
        """Return our facts about the GPU, under the names that `query_tool` uses."""
        return {}

    def inaccessible_reason(self, gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
        """Return a reason if the GPU is on the PCI bus but was not given to the selftest's container."""
        return None

    def find_node(self, path: str) -> Path | None:
        """Return where the host has the device node that a container gets as `path`."""
        return resolve(self._host.root, path)

    def is_essential(self, path: str) -> bool:
        """Return whether a host on which the GPUs work must have this device node."""
        return False

    def validator_environment(self, devices: Sequence[Gpu], folder: Path) -> Mapping[str, str]:
        """Return the variables that give the validator the host's driver, or raise StageSkipped.

        `folder` is an empty folder, which may be filled with links to the driver's files.
        """
        return {}

    def record(self, bundle: "Bundle") -> None:
        """Add this vendor's own data to a bundle, which already lists the GPUs."""
