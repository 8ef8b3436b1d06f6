"""Works out the conditions that the agent reports on a PhysicalGPU."""

from typing import NamedTuple

from gpuyard.api.modes import Mode
from gpuyard.api.physicalgpu.names import EXCLUDE_LABEL, ConditionType
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.partitions.planner import FAILING, MODE_CHANGE_PENDING, LayoutPhase, PartitionPlan
from gpuyard.kubeletplugin.state import NodeState

_DRIVER_NOT_READY_REASONS = (
    UnavailableReason.NO_DRIVER,
    UnavailableReason.DRIVER_UNUSABLE,
    UnavailableReason.DRIVER_HUNG,
    UnavailableReason.RELEASED,
    UnavailableReason.FABRIC_NOT_READY,
)


class ConditionValue(NamedTuple):
    status: str
    reason: str
    message: str = ""


def gpu_conditions(
    state: NodeState, gpu: Gpu, plan: PartitionPlan | None, *, in_use: bool
) -> dict[ConditionType, ConditionValue]:
    return {
        ConditionType.PRESENT: _present(gpu),
        ConditionType.DRIVER_READY: _driver_ready(gpu),
        ConditionType.HEALTHY: _healthy(state, gpu),
        ConditionType.CONFIGURED: _configured(state, gpu, plan),
        ConditionType.SELECTED: _selected(state, gpu),
        ConditionType.IN_USE: ConditionValue("True", "Held") if in_use else ConditionValue("False", "Free"),
        ConditionType.CORDONED: _cordoned(state, gpu),
    }


def _present(gpu: Gpu) -> ConditionValue:
    if gpu.on_bus:
        return ConditionValue("True", "OnBus")
    return ConditionValue("False", "NotOnBus", gpu.problem.message if gpu.problem else "")


def _driver_ready(gpu: Gpu) -> ConditionValue:
    if gpu.problem and gpu.problem.kind in _DRIVER_NOT_READY_REASONS:
        return ConditionValue("False", str(gpu.problem.kind), gpu.problem.message)
    return ConditionValue("True", "Bound") if gpu.on_bus else ConditionValue("Unknown", "NotOnBus")


def _healthy(state: NodeState, gpu: Gpu) -> ConditionValue:
    unavailable_reason = gpu.problem.kind if gpu.problem else None
    problems = "; ".join(state.health_problems(gpu).values())
    if unavailable_reason in (UnavailableReason.LOST, UnavailableReason.HUNG):
        return ConditionValue("False", str(unavailable_reason), problems)
    faults = state.faults_of(gpu)
    if faults:
        return ConditionValue("False", str(faults[0].kind), problems)
    if unavailable_reason in _DRIVER_NOT_READY_REASONS:
        return ConditionValue("Unknown", "DriverNotReady")
    return ConditionValue("True", "Answering")


def _configured(state: NodeState, gpu: Gpu, plan: PartitionPlan | None) -> ConditionValue:
    if plan and plan.phase is not LayoutPhase.SETTLED:
        partition_failure = state.partition_failures.get(gpu.address)
        reset_failure = state.reset_failures.get(gpu.address)
        if plan.phase is LayoutPhase.PARTITIONING and partition_failure:
            return ConditionValue("False", FAILING, partition_failure)
        if plan.phase is LayoutPhase.RESETTING and reset_failure:
            cause = f"the reset to change its mode failed: {reset_failure}"
            message = f"reboot needed, unless a later reset works: {cause}"
            return ConditionValue("False", MODE_CHANGE_PENDING, message)
        return ConditionValue("False", plan.phase.value, plan.message)
    if gpu.partitioning and gpu.partitioning.changing:
        message = (
            f"reboot needed: a change of {gpu.partitioning.technology} mode waits for the GPU to be reset"
        )
        return ConditionValue("False", MODE_CHANGE_PENDING, message)
    return ConditionValue("True", "Settled")


def _selected(state: NodeState, gpu: Gpu) -> ConditionValue:
    if state.mode is Mode.NONE:
        return ConditionValue("False", "ObservedOnly", "the node's mode is none")
    if not state.config.allows(gpu):
        return ConditionValue("False", "FilteredOut", "its PCI device ID is not allowed")
    if not state.allows(gpu):
        return ConditionValue("False", "OptedOut", f"it has the label {EXCLUDE_LABEL}=true")
    return ConditionValue("True", "Selected")


def _cordoned(state: NodeState, gpu: Gpu) -> ConditionValue:
    """The condition is true only once the scheduler can no longer allocate the GPU."""
    cordons = state.cordons_on(gpu)
    if not cordons:
        return ConditionValue("False", "NoCordon")
    if state.mode is Mode.NONE:
        return ConditionValue(
            "False", "ObservedOnly", "the node's mode is none, so another stack allocates it"
        )
    published = state.published.get(gpu.vendor)
    may_be_advertised = published is None or any(
        device.gpu_address == gpu.address and not device.tainted for device in published
    )
    if state.mode is Mode.DRA and may_be_advertised:
        return ConditionValue("False", "StillOnOffer", "the node's ResourceSlice still advertises it")
    return ConditionValue(
        "True", "Cordoned", "; ".join(f"{cordon.name}: {cordon.reason}" for cordon in cordons)
    )
