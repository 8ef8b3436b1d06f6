"""The controller's part of a PhysicalGPU's status, as data."""

from datetime import datetime

from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import BindingMode, ConditionType, ManagementState, Phase
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.partitions.planner import LayoutPhase
from gpuyard.kube.conditions import conditions_by_type, is_condition_true, make_condition

GRACE_SECONDS = 600
"""For a driver to come up."""

_MAX_MESSAGE = 1024
_STRAY, _ORPHANED = "StrayBinding", "NoOwner"


def status(slot: PhysicalGpuView, now: float, *, claimed: bool, orphan_after: float = GRACE_SECONDS) -> Json:
    phase, why = _phase(slot, now)
    state, verdict, reason = _management(slot, now, orphan_after, claimed=claimed)
    if why and slot.gpu:
        why = f"{slot.gpu.address}{f' (serial {slot.gpu.serial})' if slot.gpu.serial else ''}: {why}"
    return {
        "phase": phase.value,
        **({"message": why[:_MAX_MESSAGE]} if why else {}),
        "driverBinding": {"managementState": state.value},
        "conditions": [make_condition(slot.item, ConditionType.MANAGED, verdict, reason, "")],
    }


def is_written(slot: PhysicalGpuView, wanted: Json) -> bool:
    stored = slot.item["status"]
    return (
        all(stored.get(key) == wanted.get(key) for key in ("phase", "message"))
        and wanted["driverBinding"].items() <= stored.get("driverBinding", {}).items()
        and wanted["conditions"] == [conditions_by_type(slot.item).get(ConditionType.MANAGED)]
    )


def is_waiting(wanted: Json) -> bool:
    """Whether time alone will change it."""
    return bool(wanted["phase"] == Phase.INITIALIZING or wanted["conditions"][0]["reason"] == _STRAY)


def _phase(slot: PhysicalGpuView, now: float) -> tuple[Phase, str]:
    failing = {name: c for name, c in conditions_by_type(slot.item).items() if c["status"] == "False"}
    if not slot.gpu:
        return Phase.PENDING, "the node's agent has not described it yet"
    if found := failing.get(ConditionType.PRESENT) or failing.get(ConditionType.HEALTHY):
        return Phase.LOST if found["reason"] in ("NotOnBus", UnavailableReason.LOST) else Phase.FAILED, found[
            "message"
        ]
    if _mode(slot) == BindingMode.PASSTHROUGH:
        return Phase.PASSTHROUGH, "it is bound to a driver for virtual machines"
    if found := failing.get(ConditionType.DRIVER_READY):
        if found["reason"] == UnavailableReason.RELEASED:
            return Phase.RECONFIGURING, found["message"]
        if found["reason"] == UnavailableReason.NO_DRIVER:
            return Phase.PENDING, found["message"]
        return Phase.INITIALIZING if _age(found, now) < GRACE_SECONDS else Phase.FAILED, found["message"]
    if (found := failing.get(ConditionType.CONFIGURED)) and found["reason"] != LayoutPhase.IMPOSSIBLE:
        return Phase.RECONFIGURING, found["message"]
    return Phase.READY, ""


def _management(
    slot: PhysicalGpuView, now: float, grace: float, *, claimed: bool
) -> tuple[ManagementState, str, str]:
    """With the status and the reason of the condition `Managed`."""
    if not (slot.gpu and slot.gpu.on_bus):
        return ManagementState.UNKNOWN, "False", "NotPresent"
    found, used = conditions_by_type(slot.item), claimed or is_condition_true(slot.item, ConditionType.IN_USE)
    if not is_condition_true(slot.item, ConditionType.SELECTED):
        # Where we only observe, whoever has the GPU got it from another stack.
        if used and found.get(ConditionType.SELECTED, {}).get("reason") != "ObservedOnly":
            return ManagementState.MANAGED, "True", "ExcludedReleasePending"
        return ManagementState.EXCLUDED, "False", "Excluded"
    if used:
        return ManagementState.MANAGED, "True", "BackingAllocation"
    if _mode(slot) == BindingMode.PASSTHROUGH:
        if slot.gpu.passthrough:
            return ManagementState.MANAGED, "True", "DeclaredPassthrough"
        before = found.get(ConditionType.MANAGED, {})
        if before.get("reason") == _ORPHANED or (
            before.get("reason") == _STRAY and _age(before, now) >= grace
        ):
            return ManagementState.ORPHANED, "False", _ORPHANED
        return ManagementState.UNKNOWN, "Unknown", _STRAY
    answers = found.get(ConditionType.HEALTHY, {}).get("reason") not in (
        UnavailableReason.LOST,
        UnavailableReason.HUNG,
    )
    if (
        _mode(slot) == BindingMode.COMPUTE
        and answers
        and is_condition_true(slot.item, ConditionType.DRIVER_READY)
    ):
        return ManagementState.UNCLAIMED, "False", "NoBackingAllocation"
    return ManagementState.UNKNOWN, "False", "NotAnswering"


def _mode(slot: PhysicalGpuView) -> object:
    return slot.item["status"].get("driverBinding", {}).get("mode")


def _age(found: Json, now: float) -> float:
    try:
        return now - datetime.fromisoformat(found["lastTransitionTime"].upper()).timestamp()
    except ValueError:
        return 0
