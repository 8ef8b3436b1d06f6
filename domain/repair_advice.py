"""What an engineer should do about a GPU that has faults."""

from collections.abc import Collection

from gpuyard.api.health import Action, FaultKind
from gpuyard.domain.gpu import UnavailableReason

# The most serious faults come first, and the first match wins.
_REPAIRS: list[tuple[tuple[str, ...], str]] = [
    ((FaultKind.ROW_REMAP_FAILURE,), "replace it"),
    ((FaultKind.SURVIVABILITY,), "flash its firmware"),
    (("NotOnBus", UnavailableReason.LOST), "reboot; replace it if that recurs"),
    (
        (
            FaultKind.XID,
            FaultKind.RESET_REQUIRED,
            FaultKind.DOUBLE_BIT_ECC,
            FaultKind.WEDGED,
            UnavailableReason.HUNG,
        ),
        "reset it or reboot",
    ),
    ((FaultKind.NVLINK_ERRORS,), "check its links and switch"),
    ((FaultKind.CORE_TEMPERATURE, FaultKind.MEMORY_TEMPERATURE), "check the cooling"),
    ((UnavailableReason.NO_DRIVER, UnavailableReason.DRIVER_UNUSABLE), "repair the driver"),
    ((UnavailableReason.FABRIC_NOT_READY,), "check the fabric manager"),
    ((UnavailableReason.DRIVER_HUNG,), "reboot the node"),
]

_USUAL_ACTIONS: dict[str, Action] = {
    FaultKind.ROW_REMAP_FAILURE: Action.REPLACE,
    FaultKind.REPEAT_OFFENDER: Action.REPLACE,
    FaultKind.SURVIVABILITY: Action.REFLASH,
    UnavailableReason.LOST: Action.REBOOT,
    FaultKind.XID: Action.RESET,
    FaultKind.RESET_REQUIRED: Action.RESET,
    FaultKind.DOUBLE_BIT_ECC: Action.RESET,
    FaultKind.WEDGED: Action.RESET,
    UnavailableReason.HUNG: Action.RESET,
}


def usual_action(kind: str) -> Action:
    """Return the action for a fault of which only the kind is known."""
    return _USUAL_ACTIONS.get(kind, Action.INSPECT)


def advised_action(fault_kinds: Collection[str], *, in_use: bool, cordoned: bool) -> str | None:
    """Return the next step for a GPU, or None if it needs none.

    `fault_kinds` may also have the reasons of the PhysicalGPU's failed conditions.
    """
    for kinds, repair in _REPAIRS:
        if any(kind in fault_kinds for kind in kinds):
            return f"drain it, then {repair}" if in_use else repair
    return "uncordon it when done" if cordoned else None
