"""What a PhysicalGPU says of a card's fitness for work."""

from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.kube.conditions import conditions_by_type, is_condition_true


def is_expected_to_work(slot: PhysicalGpuView) -> bool:
    """To work once it has a driver. One bad card must not keep a node's others out of service."""
    if not (slot.gpu and slot.gpu.on_bus) or slot.gpu.pci.on_vfio:
        return False
    unhealthy = conditions_by_type(slot.item).get(ConditionType.HEALTHY, {}).get("status") == "False"
    return is_condition_true(slot.item, ConditionType.SELECTED) and not (
        unhealthy or is_condition_true(slot.item, ConditionType.CORDONED)
    )


def unready_reason(slot: PhysicalGpuView) -> str | None:
    found = conditions_by_type(slot.item)
    for name in (ConditionType.PRESENT, ConditionType.DRIVER_READY, ConditionType.HEALTHY):
        if not is_condition_true(slot.item, name):
            return str(found.get(name, {}).get("message") or f"its {name} is not true")
    return None
