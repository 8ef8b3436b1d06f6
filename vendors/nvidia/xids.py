"""What each Xid means, and whose fault it is unless the policy says otherwise."""

from gpuyard.api.health import Blame, FaultKind, Incident

XIDS = {
    13: (Blame.APPLICATION, "an exception in the graphics engine"),
    31: (Blame.APPLICATION, "a page fault in GPU memory"),
    43: (Blame.APPLICATION, "a program was stopped after its own error"),
    45: (Blame.APPLICATION, "a program's work was cleaned up"),
    48: (Blame.HARDWARE, "a double-bit ECC error"),
    63: (Blame.HARDWARE, "a row of memory waits to be remapped"),
    64: (Blame.HARDWARE, "a row of memory could not be remapped"),
    68: (Blame.APPLICATION, "an exception in the video decoder"),
    74: (Blame.HARDWARE, "an NVLink error"),
    79: (Blame.HARDWARE, "the GPU has fallen off the bus"),
    94: (Blame.APPLICATION, "an ECC error that was contained to one program"),
    95: (Blame.HARDWARE, "an ECC error that was not contained"),
    109: (Blame.HARDWARE, "a context switch timed out"),
    119: (Blame.HARDWARE, "the GPU's system processor did not answer"),
    120: (Blame.HARDWARE, "an error in the GPU's system processor"),
    # It only echoes another Xid, and the action itself is read at each check.
    154: (Blame.IGNORED, "the driver's recovery action has changed"),
}


def meaning(xid: int) -> str:
    return XIDS[xid][1] if xid in XIDS else "not in gpuyard's table"


def incident(address: str, xid: int) -> Incident:
    blame = XIDS[xid][0] if xid in XIDS else None
    return Incident(address, FaultKind.XID, f"Xid {xid}: {meaning(xid)}", xid, blame)
