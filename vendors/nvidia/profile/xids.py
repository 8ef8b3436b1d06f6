"""What each Xid (an error number of NVIDIA's driver) means, and how it is classed by default.

The class follows the first action that NVIDIA's Xid catalogue gives for the number. The policy can override
it.
"""

from gpuyard.api.health import Action, FaultKind, XidClass
from gpuyard.domain.health import DriverEvent

# The catalogue asks for a reset, a reboot or a repair.
_HARDWARE = {
    46: "the GPU has stopped processing",
    48: "a double-bit ECC error",
    54: "the card's auxiliary power is not connected",
    62: "the GPU's power management controller has halted",
    64: "a row of memory could not be remapped",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    95: "an ECC error that was not contained",
    109: "a context switch timed out",
    110: "a security fault",
    119: "the GPU's system processor did not answer",
    120: "an error in the GPU's system processor",
    136: "an NVLink could not be trained",
    140: "an ECC error from which the GPU cannot recover",
    142: "an error in a video encoder",
    143: "the GPU could not be initialised",
    151: "an encryption key could not be rotated",
    155: "software has taken an NVLink down",
    156: "a part of the GPU waits to be retired",
    158: "a fatal timeout in the GPU",
}
# The catalogue asks for the program to be restarted. 43 and 45 tell that one has already been stopped.
_APPLICATION = {
    8: "a program's work timed out",
    **dict.fromkeys((11, 25, 32, 80), "a program's stream of commands was invalid or damaged"),
    13: "an exception in the graphics engine",
    31: "a page fault in GPU memory",
    **dict.fromkeys((39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)), "an error in a copy engine"),
    43: "a program was stopped after its own error",
    45: "a program's work was cleaned up",
    60: "an error in the security engine",
    **dict.fromkeys((68, 83, 84, 88, 89, 96, 97, 98), "an exception in a video decoder"),
    69: "a class error in the graphics engine",
    **dict.fromkeys((82, *range(99, 106)), "an exception in a JPEG decoder"),
    **dict.fromkeys((86, 139), "an exception in an optical flow engine"),
    94: "an ECC error that was contained to one program",
}
# The catalogue asks for nothing.
_IGNORED = {
    **dict.fromkeys((37, 38, 66, 67), "an error in the firmware that switches contexts"),
    44: "a fault in the graphics engine during a context switch",
    63: "a row of memory waits to be remapped",
    92: "many single-bit ECC errors were corrected",
    93: "the InfoROM has reached its limit of erasures",
    **dict.fromkeys((106, 107), "a test message"),
    121: "a corrected error on the link to the CPU",
    137: "a forbidden access over NVLink",
    141: "an error in a fast path for commands",
    **dict.fromkeys((152, 153), "an error in the deep learning accelerator"),
    # Xid 154 only echoes another Xid, and the recovery action itself is read at each check.
    154: "the driver's recovery action has changed",
    157: "a part of the GPU could not be retired",
    **dict.fromkeys((160, 161), "a notice about the retirement of a memory channel"),
}
# The number does not tell whether the GPU is at fault, and NVML's event has no more than the number.
_UNDECIDED = {
    78: "a vGPU could not start",
    **dict.fromkeys(range(144, 151), "an NVLink error, whose severity only the kernel's log has"),
    159: "an error on the link to the CPU",
}

XIDS: dict[int, tuple[XidClass | None, str]] = {
    xid: (xid_class, text)
    for xid_class, texts in (
        (XidClass.HARDWARE, _HARDWARE),
        (XidClass.APPLICATION, _APPLICATION),
        (XidClass.IGNORED, _IGNORED),
        (None, _UNDECIDED),
    )
    for xid, text in texts.items()
}
HARMLESS = frozenset((*_APPLICATION, *_IGNORED))

# An Xid that is not listed here has no advised action, or one that depends on its text.
_ACTIONS = {
    **dict.fromkeys(_APPLICATION, Action.RESTART_APPLICATION),
    **dict.fromkeys(_HARDWARE, Action.RESET),
    **dict.fromkeys((79, 151), Action.REBOOT),
    # The catalogue asks for the power cables to be checked, for newer software, and for NVIDIA's support.
    **dict.fromkeys((54, 78, 142), Action.INSPECT),
}


def meaning(xid: int) -> str:
    return XIDS[xid][1] if xid in XIDS else "not in gpuyard's table"


def incident(address: str, xid: int, *partition_ids: int) -> DriverEvent:
    xid_class = XIDS[xid][0] if xid in XIDS else None
    message = f"Xid {xid}: {meaning(xid)}"
    action = _ACTIONS.get(xid, Action.NONE)
    return DriverEvent(address, FaultKind.XID, message, xid, xid_class, partition_ids, action=action)
