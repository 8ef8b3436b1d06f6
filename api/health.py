"""The names that users see for GPU health: taints, the kinds of fault, and the classes of Xid error."""

from enum import StrEnum

from gpuyard.api.names import DOMAIN

UNHEALTHY_TAINT = f"{DOMAIN}/unhealthy"
CORDONED_TAINT = f"{DOMAIN}/cordoned"
CLEAR_FAULTS_ANNOTATION = f"{DOMAIN}/clear-faults"
"""A user puts this on a PhysicalGPU, with the comma-separated IDs of the faults to clear."""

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


class XidClass(StrEnum):
    HARDWARE = "hardware"
    """The Xid is a fault, which takes the GPU out of service."""
    APPLICATION = "application"
    """The Xid is recorded in the history of the GPU's pods."""
    IGNORED = "ignored"
    """The Xid is only logged and counted."""
