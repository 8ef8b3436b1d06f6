"""What can be wrong with a GPU that may still answer."""

from enum import StrEnum

from gpuyard.api.names import DOMAIN

UNHEALTHY_TAINT = f"{DOMAIN}/unhealthy"
CORDONED_TAINT = f"{DOMAIN}/cordoned"
CLEAR_FAULTS_ANNOTATION = f"{DOMAIN}/clear-faults"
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


class XidClass(StrEnum):
    HARDWARE = "hardware"
    """The GPU leaves service."""
    APPLICATION = "application"
    """It is recorded against the GPU's pods."""
    IGNORED = "ignored"
    """It is only counted."""
