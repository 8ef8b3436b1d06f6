"""A recovery plan's events, as data: which GPUs need one, and which approval lets it go ahead."""

import hashlib
import re
from collections.abc import Collection, Iterator

from gpuyard.api.gpu import Trouble, pci_id
from gpuyard.api.health import FaultKind
from gpuyard.api.lifecycle.recovery import NVIDIA_RESET, REFLASH, Approval, Event, EventState, RecoverySpec
from gpuyard.api.physical.names import ConditionType
from gpuyard.controller.inventory.slots import Slot
from gpuyard.controller.lifecycle.work import View
from gpuyard.controller.summaries import Node
from gpuyard.kube.conditions import conditions, is_true
from gpuyard.vendors.intel.models import VENDOR as INTEL
from gpuyard.vendors.nvidia.readings import VENDOR as NVIDIA

_MAX_NODE = 26
# Heat and a failed remap are not among them: no reset cures those.
_RESET_CURES = {
    FaultKind.XID,
    FaultKind.RESET_REQUIRED,
    FaultKind.DOUBLE_BIT_ECC,
    FaultKind.NVLINK_ERRORS,
    Trouble.LOST,
    Trouble.HUNG,
}


def vendor_of(spec: RecoverySpec) -> str:
    return NVIDIA if spec.default_reset_type == NVIDIA_RESET else INTEL


def needed(view: View, spec: RecoverySpec) -> Iterator[Event]:
    for node in view.slots:
        for slot in view.cards(node, vendor_of(spec)):
            if not (
                slot.gpu and pci_id(slot.gpu.pci.device_id) == spec.device_id and (found := _need(slot, spec))
            ):
                continue
            (reason, type_), address = found, slot.gpu.address
            fields = {
                "id": event_id(node, type_, address),
                "nodeName": node,
                "gpuBDF": address,
                "reason": reason,
            }
            kind = {"type": type_, "suggestedType": type_}
            yield Event.model_validate(fields | {"recoveryType": kind, "state": EventState.WAITING_APPROVAL})


def event_id(node: str, type_: str, address: str) -> str:
    if len(node) > _MAX_NODE:
        node = f"{node[: _MAX_NODE - 7]}-{hashlib.sha256(node.encode()).hexdigest()[:6]}"
    return f"evt-{node}-{type_}-{re.sub('[:.]', '-', address.removeprefix('0000:'))}"


def approval(spec: RecoverySpec, event: Event, node: Node, used: Collection[str | None]) -> Approval | None:
    """One that names the event comes first. `used` has those that events have, and may not be marked yet."""
    for own in sorted(spec.approvals, key=lambda own: own.event_id is None):
        if own.consumed or (own.id in used and not own.persistent):
            continue
        if own.event_id == event.id:
            return own
        if (selector := own.selector) and event.state is not EventState.FAILED:  # noqa: SIM102
            if (
                selector.recovery_type in (None, event.recovery_type.suggested_type)
                and selector.node_name in (None, node.name)
                and selector.node_selector.items() <= node.labels.items()
            ):
                return own
    return None


def _need(slot: Slot, spec: RecoverySpec) -> tuple[str, str] | None:
    """The reason, and the type of recovery."""
    if not is_true(slot.item, ConditionType.SELECTED):
        return None
    kinds = {*slot.faults, conditions(slot.item).get(ConditionType.HEALTHY, {}).get("reason")}
    if FaultKind.SURVIVABILITY in kinds:
        return "survivability-mode", REFLASH
    if FaultKind.WEDGED in kinds:
        return "gpu-wedged", spec.default_reset_type
    return (
        ("gpu-reset-required", NVIDIA_RESET) if vendor_of(spec) == NVIDIA and kinds & _RESET_CURES else None
    )
