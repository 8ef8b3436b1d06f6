"""What `gpuyard selftest` needs to know of a vendor, beyond its adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.backend import HardwareBackend
from gpuyard.vendors.hardware.host import Host

if TYPE_CHECKING:  # The bundle holds findings, so it imports this module.
    from gpuyard.vendors.selftest.bundle import Bundle

Facts = Mapping[str, object]
"""What does not change from one moment to the next, by a name for people. An unknown one is None."""


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    WARNING = "warning"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    vendor: str | None
    check: str
    gpu: str | None
    """A PCI address, if it concerns one GPU."""
    result: Outcome
    message: str


@dataclass(frozen=True)
class ToolReading:
    """What the vendor's tool says of one GPU."""

    facts: Facts = field(default_factory=dict)
    memory_mib: int | None = None
    values: Mapping[str, float] = field(default_factory=dict)
    """By Measure."""
    problem: str | None = None
    """Why the tool could not read it."""


class Inspector(Protocol):
    """It is made from a Host and that vendor's adapter, and changes nothing on the host."""

    tool: str
    reads_same_interface: bool
    """Whether the tool asks the interface that we ask, so that each must have all that the other has."""
    memory_tolerance: float
    """The share by which the tool's size of a card's memory may differ from ours."""

    async def query_tool(self) -> Mapping[str, ToolReading]:
        """By PCI address, in bounded time. Raises Skip if the tool is optional, or GpuyardError."""

    def facts(self, gpu: Gpu) -> Facts:
        """Ours, under the names that the tool's have."""

    def inaccessible_reason(self, gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
        """The reason, if the GPU is on the bus but was not given to this container."""

    def find_node(self, path: str) -> Path | None:
        """Where the host has the device node that a container gets as `path`."""

    def is_essential(self, path: str) -> bool:
        """Whether a host on which the GPUs work must have this device node."""

    def validator_environment(self, devices: Sequence[Gpu], folder: Path) -> Mapping[str, str]:
        """The variables that give the validator the host's driver, through `folder`. May raise Skip."""

    def record(self, bundle: "Bundle") -> None:
        """Add what only this vendor knows. The bundle has its cards already."""


def inspector_of(vendor: str, host: Host, adapter: HardwareBackend) -> Inspector:
    made: Inspector = import_module(f"gpuyard.vendors.{vendor}.hardware.inspector").INSPECTOR(host, adapter)
    return made
