"""What a PhysicalGPU says of a card's fitness for work."""

from gpuyard.api.physical.names import ConditionType
from gpuyard.controller.inventory.slots import Slot
from gpuyard.kube.conditions import conditions, is_true


def is_expected(slot: Slot) -> bool:
    """To work once it has a driver. One bad card must not keep a node's others out of service."""
    if not (slot.gpu and slot.gpu.on_bus) or slot.gpu.pci.on_vfio:
        return False
    unhealthy = conditions(slot.item).get(ConditionType.HEALTHY, {}).get("status") == "False"
    return is_true(slot.item, ConditionType.SELECTED) and not (
        unhealthy or is_true(slot.item, ConditionType.CORDONED)
    )


def flaw(slot: Slot) -> str | None:
    found = conditions(slot.item)
    for name in (ConditionType.PRESENT, ConditionType.DRIVER_READY, ConditionType.HEALTHY):
        if not is_true(slot.item, name):
            return str(found.get(name, {}).get("message") or f"its {name} is not true")
    return None
