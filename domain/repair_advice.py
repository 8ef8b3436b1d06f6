"""What an engineer should do about a GPU that has faults."""

from collections.abc import Collection

from gpuyard.api.health import Action, FaultKind
from gpuyard.domain.gpu import UnavailableReason

# The most serious faults come first, and the first match wins.
_REPAIRS: list[tuple[tuple[str, ...], str]] = [
    ((FaultKind.ROW_REMAP_FAILURE, Action.REPLACE), "replace it"),
    ((FaultKind.SURVIVABILITY,), "flash its firmware"),
    (("NotOnBus", UnavailableReason.LOST, Action.REBOOT), "reboot; replace it if that recurs"),
    (
        (
            FaultKind.XID,
            FaultKind.RESET_REQUIRED,
            FaultKind.DOUBLE_BIT_ECC,
            FaultKind.WEDGED,
            UnavailableReason.HUNG,
            Action.RESET,
        ),
        "reset it or reboot",
    ),
    ((FaultKind.NVLINK_ERRORS, FaultKind.NVLINK_DOWN, FaultKind.SXID), "check its links and switch"),
    ((FaultKind.POWER_BRAKE, FaultKind.HARDWARE_SLOWDOWN), "check the power supply and the cooling"),
    (
        (FaultKind.PCIE_ERRORS, FaultKind.PCIE_REPLAYS, FaultKind.PCIE_LINK_NARROW),
        "reseat it, and check its riser",
    ),
    ((FaultKind.RDMA_PORT_DOWN, FaultKind.RDMA_PORT_DEGRADED), "check its NIC's cable and switch port"),
    ((FaultKind.CORE_TEMPERATURE, FaultKind.MEMORY_TEMPERATURE), "check the cooling"),
    ((UnavailableReason.NO_DRIVER, UnavailableReason.DRIVER_UNUSABLE), "repair the driver"),
    (
        (UnavailableReason.FABRIC_NOT_READY, FaultKind.FABRIC_UNHEALTHY, FaultKind.FABRIC_DEGRADED),
        "check the fabric manager",
    ),
    ((UnavailableReason.DRIVER_HUNG,), "reboot the node"),
    ((Action.INSPECT,), "inspect it"),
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


def advised_action(
    fault_kinds: Collection[str], actions: Collection[Action] = (), *, in_use: bool, cordoned: bool
) -> str | None:
    """Return the next step for a GPU, or None if it needs none.

    `fault_kinds` may also have the reasons of the PhysicalGPU's failed conditions. `actions` are those that
    its faults call for.
    """
    repair = _repair(fault_kinds, actions)
    if repair:
        return f"drain it, then {repair}" if in_use else repair
    return "uncordon it when done" if cordoned else None


def _repair(fault_kinds: Collection[str], actions: Collection[Action]) -> str | None:
    if actions and set(actions) == {Action.VALIDATE}:
        return "validate it"
    if set(actions) == {Action.INSPECT}:  # Most Xids call for a reset, but these do not.
        fault_kinds = set(fault_kinds) - {FaultKind.XID}
    for causes, repair in _REPAIRS:
        if any(cause in fault_kinds or cause in actions for cause in causes):
            return repair
    return None
