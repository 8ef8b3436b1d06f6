"""The names, the label and the status values of a GPUHealthRecord."""

import hashlib
import re
from enum import StrEnum

from gpuyard.api.names import DOMAIN
from gpuyard.api.physicalgpu.names import object_name

KIND = "GPUHealthRecord"
PLURAL = "gpuhealthrecords"

OUT_OF_SERVICE_LABEL = f"{DOMAIN}/out-of-service"
"""This is `true` on each record that keeps its card out of service. The agents watch only those."""

WORKLOAD_BLAMED_REASON = "GPUFaultsBlamedOnWorkload"
"""The reason of the Event that a blamed workload gets."""

MAX_INCIDENTS = 32
MAX_ERRORS = 8
MAX_WORKLOADS = 8

_PLAIN = re.compile(r"[a-z0-9]([a-z0-9-]{0,62}[a-z0-9])?")


class Blame(StrEnum):
    CARD = "Card"
    WORKLOAD = "Workload"
    """One workload had the same error on many cards."""
    NODE = "Node"
    """Most of the node's GPUs failed at once."""


def record_name(uuid: str | None, serial: str | None, node: str = "", slot: str = "") -> str:
    """Return the name of a card's record. The node and the slot count only if it has no UUID or serial."""
    if uuid:
        return _name("gpu", uuid.lower().removeprefix("gpu-"))
    if serial:
        return _name("serial", serial.lower())
    return f"slot-{object_name(node, slot)}"


def _name(prefix: str, value: str) -> str:
    """Firmware may put any character in a serial, and an object's name may not have those."""
    return f"{prefix}-{value if _PLAIN.fullmatch(value) else hashlib.sha256(value.encode()).hexdigest()[:20]}"
