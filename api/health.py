"""The names that users see for GPU health: taints, the kinds of finding, actions, and classes of Xid."""

from enum import StrEnum

from gpuyard.api.names import DOMAIN

UNHEALTHY_TAINT = f"{DOMAIN}/unhealthy"
CORDONED_TAINT = f"{DOMAIN}/cordoned"
CLEAR_FAULTS_ANNOTATION = f"{DOMAIN}/clear-faults"
"""A user puts this on a PhysicalGPU, with the comma-separated IDs of the faults to clear."""
RESET_FAULTS_ANNOTATION = f"{DOMAIN}/reset-faults"
"""The controller puts this on a PhysicalGPU, with the IDs of the faults that the GPU had before its reset."""

MAX_FAULTS = 32
MAX_EVIDENCE = 512


class FaultKind(StrEnum):
    """The kind of a fault or of a warning."""

    XID = "Xid"
    RESET_REQUIRED = "ResetRequired"
    DOUBLE_BIT_ECC = "DoubleBitECC"
    ROW_REMAP_FAILURE = "RowRemapFailure"
    NVLINK_ERRORS = "NVLinkErrors"
    CORE_TEMPERATURE = "CoreTemperature"
    MEMORY_TEMPERATURE = "MemoryTemperature"
    WEDGED = "Wedged"
    SURVIVABILITY = "Survivability"
    # The kernel's log shows these.
    SXID = "SXid"
    INIT_FAILED = "InitFailed"
    ENGINE_HANG = "EngineHang"
    DRIVER_RESET = "DriverReset"
    PCIE_LINK_DOWN = "PCIeLinkDown"
    # The kernel's log or the periodic check shows these.
    PCIE_FATAL_ERROR = "PCIeFatalError"
    PCIE_ERRORS = "PCIeErrors"
    # The periodic check shows these.
    PCIE_REPLAYS = "PCIeReplays"
    PCIE_LINK_NARROW = "PCIeLinkNarrow"
    HARDWARE_SLOWDOWN = "HardwareSlowdown"
    POWER_BRAKE = "PowerBrake"
    REMAP_PENDING = "RemapPending"
    MEMORY_WORN = "MemoryWorn"
    NVLINK_DOWN = "NVLinkDown"
    FABRIC_UNHEALTHY = "FabricUnhealthy"
    FABRIC_DEGRADED = "FabricDegraded"
    RDMA_PORT_DOWN = "RDMAPortDown"
    RDMA_PORT_DEGRADED = "RDMAPortDegraded"
    # The card's record shows these.
    PREVIOUS_FAULT = "PreviousFault"
    REPEAT_OFFENDER = "RepeatOffender"


class Severity(StrEnum):
    WARNING = "Warning"
    """The GPU stays in service, and is offered last."""
    FAULT = "Fault"
    """The GPU is out of service."""


class Action(StrEnum):
    """What a finding calls for. The most drastic action comes last."""

    NONE = "None"
    RESTART_APPLICATION = "RestartApplication"
    VALIDATE = "Validate"
    INSPECT = "Inspect"
    """A person has to look at something that no reset repairs, such as the cooling or a cable."""
    RESET = "Reset"
    REBOOT = "Reboot"
    REFLASH = "Reflash"
    REPLACE = "Replace"


class XidClass(StrEnum):
    HARDWARE = "hardware"
    """The Xid is a fault, which takes the GPU out of service."""
    APPLICATION = "application"
    """The Xid is recorded in the history of the GPU's pods."""
    IGNORED = "ignored"
    """The Xid is only logged and counted."""
