"""Reads from a PhysicalGPU whether its GPU is expected to work, and whether it does."""

from gpuyard.api.health import Action
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.kube.conditions import conditions_by_type, is_condition_true


def is_expected_to_work(view: PhysicalGpuView) -> bool:
    """Return whether the GPU should work once it has a driver.

    A GPU that is known to be bad is not, so that it cannot keep the node's other GPUs out of service.
    """
    if not view.gpu or not view.gpu.on_bus or view.gpu.pci.on_vfio:
        return False
    is_unhealthy = conditions_by_type(view.item).get(ConditionType.HEALTHY, {}).get("status") == "False"
    if is_unhealthy or is_condition_true(view.item, ConditionType.CORDONED):
        return False
    return is_condition_true(view.item, ConditionType.SELECTED)


def unready_reason(view: PhysicalGpuView) -> str | None:
    conditions = conditions_by_type(view.item)
    required = [ConditionType.PRESENT, ConditionType.DRIVER_READY]
    # A fault that only a validation ends must not keep the GPU from that validation.
    if {fault.action for fault in view.reported_faults} != {Action.VALIDATE}:
        required.append(ConditionType.HEALTHY)
    for name in required:
        condition = conditions.get(name, {})
        if condition.get("status") != "True":
            return condition.get("message") or f"the GPU's condition {name} is not true"
    return None
