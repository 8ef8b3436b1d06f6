"""Says which errors belong to a card, and which of those something else can have caused."""

from gpuyard.api.health import FaultKind
from gpuyard.domain.gpu import UnavailableReason


def error_name(kind: str, xid: int | None) -> str:
    """Return the name under which two faults count as the same error."""
    return f"Xid {xid}" if kind == FaultKind.XID and xid is not None else str(kind)


def _xids(*numbers: int) -> frozenset[str]:
    return frozenset(error_name(FaultKind.XID, number) for number in numbers)


# Xid 54 is about the power cables, and the others are about an NVLink.
_OF_THE_SLOT = _xids(54, 74, *range(144, 151), 155)
# These are in the card's memory or its firmware.
_ONLY_THE_CARD = _xids(48, 63, 64, 92, 94, 95, 140, 156, 171, 172) | {
    FaultKind.DOUBLE_BIT_ECC,
    FaultKind.ROW_REMAP_FAILURE,
    FaultKind.REMAP_PENDING,
    FaultKind.MEMORY_WORN,
    FaultKind.SURVIVABILITY,
}
_CARD_OR_NODE = _xids(79) | {UnavailableReason.LOST, FaultKind.INIT_FAILED}
_CARD_NODE_OR_PROGRAM = frozenset(
    {
        FaultKind.XID,
        FaultKind.RESET_REQUIRED,
        FaultKind.WEDGED,
        FaultKind.ENGINE_HANG,
        FaultKind.DRIVER_RESET,
        UnavailableReason.HUNG,
    }
)

REPEATING_ERRORS = _xids(79, 95, 109, 119)
"""The driver goes on reporting these long after the first time. The list is NVSentinel's."""


def is_of_the_card(kind: str, xid: int | None) -> bool:
    """Return False for a fault that stays behind when the card moves, such as one of cooling or of a link."""
    error = error_name(kind, xid)
    is_listed = kind in _CARD_NODE_OR_PROGRAM or error in _ONLY_THE_CARD or error in _CARD_OR_NODE
    return is_listed and error not in _OF_THE_SLOT


def node_can_cause(error: str) -> bool:
    return error not in _ONLY_THE_CARD


def program_can_cause(error: str) -> bool:
    return error not in _ONLY_THE_CARD and error not in _CARD_OR_NODE
