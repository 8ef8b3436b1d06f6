"""Works out the controller's part of a PhysicalGPU's status: its phase and its management state."""

from typing import Literal

from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import BindingMode, ConditionType, ManagementState, Phase
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.partitions.planner import LayoutPhase
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.objects import Condition

GRACE_SECONDS = 600
"""How long a driver may take to come up before its GPU counts as failed."""

_MAX_MESSAGE_LENGTH = 1024
_STRAY_BINDING = "StrayBinding"
_NO_OWNER = "NoOwner"


def desired_status(
    view: PhysicalGpuView, now: float, *, claimed: bool, orphan_after: float = GRACE_SECONDS
) -> Json:
    """`orphan_after` is how many seconds a GPU may be bound to VFIO for nobody before it is `Orphaned`."""
    phase, message = _phase(view, now)
    state, managed = _management(view, now, orphan_after, claimed=claimed)
    status: Json = {
        "phase": phase.value,
        "driverBinding": {"managementState": state.value},
        "conditions": [managed.to_condition(view.item, ConditionType.MANAGED)],
    }
    if message and view.gpu:
        serial = f" (serial {view.gpu.serial})" if view.gpu.serial else ""
        message = f"{view.gpu.address}{serial}: {message}"
    if message:
        status["message"] = message[:_MAX_MESSAGE_LENGTH]
    return status


def is_written(view: PhysicalGpuView, status: Json) -> bool:
    stored = view.item["status"]
    return (
        all(stored.get(key) == status.get(key) for key in ("phase", "message"))
        and status["driverBinding"].items() <= stored.get("driverBinding", {}).items()
        and status["conditions"] == [conditions_by_type(view.item).get(ConditionType.MANAGED)]
    )


def changes_with_time(status: Json) -> bool:
    """Return whether the status is in a grace period, whose end no watch event will announce."""
    return bool(status["phase"] == Phase.INITIALIZING or status["conditions"][0]["reason"] == _STRAY_BINDING)


def _phase(view: PhysicalGpuView, now: float) -> tuple[Phase, str]:
    """Return the phase, and the message that explains it."""
    if not view.gpu:
        return Phase.PENDING, "the node's agent has not described it yet"
    failing = {
        name: condition
        for name, condition in conditions_by_type(view.item).items()
        if condition["status"] == "False"
    }
    hardware = failing.get(ConditionType.PRESENT) or failing.get(ConditionType.HEALTHY)
    if hardware:
        is_lost = hardware["reason"] in ("NotOnBus", UnavailableReason.LOST)
        return Phase.LOST if is_lost else Phase.FAILED, hardware["message"]
    if _binding_mode(view) == BindingMode.PASSTHROUGH:
        return Phase.PASSTHROUGH, "it is bound to a driver for virtual machines"
    driver = failing.get(ConditionType.DRIVER_READY)
    if driver:
        return _phase_without_driver(driver, now), driver["message"]
    layout = failing.get(ConditionType.CONFIGURED)
    if layout and layout["reason"] != LayoutPhase.IMPOSSIBLE:
        return Phase.RECONFIGURING, layout["message"]
    return Phase.READY, ""


def _phase_without_driver(driver_ready: Condition, now: float) -> Phase:
    if driver_ready["reason"] == UnavailableReason.RELEASED:
        return Phase.RECONFIGURING
    if driver_ready["reason"] == UnavailableReason.NO_DRIVER:
        return Phase.PENDING
    return Phase.INITIALIZING if _age(driver_ready, now) < GRACE_SECONDS else Phase.FAILED


def _management(
    view: PhysicalGpuView, now: float, orphan_after: float, *, claimed: bool
) -> tuple[ManagementState, ConditionResult]:
    """Return the management state, and the condition `Managed` that goes with it."""
    if not (view.gpu and view.gpu.on_bus):
        return ManagementState.UNKNOWN, _managed("False", "NotPresent")
    is_in_use = claimed or is_condition_true(view.item, ConditionType.IN_USE)
    if not is_condition_true(view.item, ConditionType.SELECTED):
        # On a node that we only observe, whoever has the GPU got it from another driver.
        if is_in_use and view.reason(ConditionType.SELECTED) != "ObservedOnly":
            return ManagementState.MANAGED, _managed("True", "ExcludedReleasePending")
        return ManagementState.EXCLUDED, _managed("False", "Excluded")
    if is_in_use:
        return ManagementState.MANAGED, _managed("True", "BackingAllocation")
    if _binding_mode(view) == BindingMode.PASSTHROUGH:
        if view.gpu.passthrough:
            return ManagementState.MANAGED, _managed("True", "DeclaredPassthrough")
        if _is_orphaned(view, now, orphan_after):
            return ManagementState.ORPHANED, _managed("False", _NO_OWNER)
        return ManagementState.UNKNOWN, _managed("Unknown", _STRAY_BINDING)
    answers = not view.is_lost_or_hung and is_condition_true(view.item, ConditionType.DRIVER_READY)
    if _binding_mode(view) == BindingMode.COMPUTE and answers:
        return ManagementState.UNCLAIMED, _managed("False", "NoBackingAllocation")
    return ManagementState.UNKNOWN, _managed("False", "NotAnswering")


def _managed(status: Literal["True", "False", "Unknown"], reason: str) -> ConditionResult:
    return ConditionResult(status, reason, "")


def _is_orphaned(view: PhysicalGpuView, now: float, orphan_after: float) -> bool:
    stored = conditions_by_type(view.item).get(ConditionType.MANAGED, {})
    if stored.get("reason") == _STRAY_BINDING:
        return _age(stored, now) >= orphan_after
    return stored.get("reason") == _NO_OWNER


def _binding_mode(view: PhysicalGpuView) -> object:
    return view.item["status"].get("driverBinding", {}).get("mode")


def _age(condition: Condition, now: float) -> float:
    try:
        return now - parse_timestamp(condition["lastTransitionTime"])
    except ValueError:
        return 0
