"""What can be wrong with a GPU that may still answer."""

from dataclasses import dataclass
from enum import StrEnum

from gpuyard.api.attributes import DOMAIN

UNHEALTHY_TAINT = f"{DOMAIN}/unhealthy"
CORDONED_TAINT = f"{DOMAIN}/cordoned"
CLEAR_ANNOTATION = f"{DOMAIN}/clear-faults"
"""On a PhysicalGPU: the IDs of the faults to clear, with commas between."""

MAX_FAULTS = 32


class FaultKind(StrEnum):
    XID = "Xid"
    RESET_REQUIRED = "ResetRequired"
    DOUBLE_BIT_ECC = "DoubleBitECC"
    ROW_REMAP_FAILURE = "RowRemapFailure"
    NVLINK_ERRORS = "NVLinkErrors"
    CORE_TEMPERATURE = "CoreTemperature"
    MEMORY_TEMPERATURE = "MemoryTemperature"
    WEDGED = "Wedged"
    SURVIVABILITY = "Survivability"


class Blame(StrEnum):
    HARDWARE = "hardware"
    """The GPU leaves service."""
    APPLICATION = "application"
    """It is recorded against the GPU's pods."""
    IGNORED = "ignored"
    """It is only counted."""


@dataclass(frozen=True)
class Incident:
    """Something that a driver announces once."""

    address: str
    kind: FaultKind
    message: str
    xid: int | None = None
    blame: Blame | None = Blame.HARDWARE
    """None if the vendor's table does not have it."""


@dataclass(frozen=True)
class Fault:
    id: str
    kind: FaultKind
    message: str
    since: float
    epoch: str
    """The boot, and the binding of the driver, in which it was last seen."""
    xid: int | None = None


@dataclass(frozen=True)
class Taint:
    key: str
    value: str
    since: str
