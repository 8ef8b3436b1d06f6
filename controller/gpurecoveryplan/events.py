"""A recovery plan's events, as data: which GPUs need one, which approval lets it go ahead, and its states."""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from gpuyard.api.gpurecoveryplan.crd import (
    MAX_STATE_MESSAGE,
    NVIDIA_RESET,
    REFLASH,
    Approval,
    EventState,
    RecoveryEvent,
    RecoverySpec,
)
from gpuyard.api.health import FaultKind
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.domain.digest import digest
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.pci import pci_id
from gpuyard.kube.client import timestamp
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.vendors.intel.profile.models import VENDOR as INTEL
from gpuyard.vendors.nvidia.profile.readings import VENDOR as NVIDIA

APPROVED = (EventState.BLOCKED, EventState.DRAINING, EventState.IN_PROGRESS)

_MAX_NODE = 26
# Heat and a failed remap are not among them: no reset cures those.
_RESET_CURES = {
    FaultKind.XID,
    FaultKind.RESET_REQUIRED,
    FaultKind.DOUBLE_BIT_ECC,
    FaultKind.NVLINK_ERRORS,
    UnavailableReason.LOST,
    UnavailableReason.HUNG,
}


def vendor_of(spec: RecoverySpec) -> str:
    return NVIDIA if spec.default_reset_type == NVIDIA_RESET else INTEL


def needed(view: FleetSnapshot, spec: RecoverySpec, older: Sequence[Json]) -> Iterator[RecoveryEvent]:
    """A card belongs to the oldest plan that matches it. `older` has the specs as they are stored."""
    stored = spec.stored()
    for node in view.gpus_by_node:
        for slot in view.vendor_gpus(node, vendor_of(spec)):
            if not (slot.gpu and _matches(stored, slot.gpu) and (found := _need(slot, spec))):
                continue
            if any(_matches(other, slot.gpu) for other in older):
                continue
            (reason, type_), address = found, slot.gpu.address
            fields = {
                "id": event_id(node, type_, address),
                "nodeName": node,
                "gpuBDF": address,
                "reason": reason,
            }
            kind = {"type": type_, "suggestedType": type_}
            yield RecoveryEvent.model_validate(
                fields | {"recoveryType": kind, "state": EventState.WAITING_APPROVAL}
            )


def event_id(node: str, type_: str, address: str) -> str:
    if len(node) > _MAX_NODE:
        node = f"{node[: _MAX_NODE - 7]}-{hashlib.sha256(node.encode()).hexdigest()[:6]}"
    return f"evt-{node}-{type_}-{re.sub('[:.]', '-', address.removeprefix('0000:'))}"


def with_approval(
    view: FleetSnapshot, spec: RecoverySpec, event: RecoveryEvent, used: set[str | None]
) -> RecoveryEvent:
    if event.state in (*APPROVED, EventState.SUCCEEDED) or event.node_name not in view.nodes:
        return event
    found = _approval(spec, event, view.nodes[event.node_name], used)
    type_ = found.override.recovery_type if found and found.override else event.recovery_type.suggested_type
    if type_ == REFLASH and not (spec.firmware and spec.firmware.source.container_source):
        return in_state(event, EventState.MISSING_FIRMWARE, "set firmware.source.containerSource")
    if (type_ == NVIDIA_RESET) != (spec.default_reset_type == NVIDIA_RESET):
        return in_state(
            event, event.state, f"its approval chooses {type_}, which is for another vendor's cards"
        )
    if not found:
        return (
            in_state(event, EventState.WAITING_APPROVAL, None)
            if event.state is EventState.MISSING_FIRMWARE
            else event
        )
    kind = event.recovery_type.model_copy(update={"type": type_})
    return in_state(
        event,
        EventState.BLOCKED,
        None,
        approval_id=found.id,
        approval_matched_at=timestamp(),
        recovery_type=kind,
    )


def attempt(event: RecoveryEvent) -> str:
    return digest(event.approval_id, event.approval_matched_at, event.retry_count)


def is_unknown(view: FleetSnapshot, event: RecoveryEvent) -> bool:
    """A card whose driver is let go of, or is not up, has not shown that it is well."""
    own = [
        s
        for s in view.gpus_by_node.get(event.node_name, ())
        if s.gpu and s.gpu.address == event.gpu_bdf and s.gpu.on_bus
    ]
    return any(
        is_condition_true(s.item, ConditionType.SELECTED)
        and not is_condition_true(s.item, ConditionType.DRIVER_READY)
        for s in own
    )


def in_state(event: RecoveryEvent, state: EventState, message: str | None, **more: Any) -> RecoveryEvent:
    said = message[:MAX_STATE_MESSAGE] if message else None
    return event.model_copy(update={"state": state, "state_message": said, **more})


def unapproved(event: RecoveryEvent, state: EventState, message: str, **more: Any) -> RecoveryEvent:
    fields = "approval_id", "approval_matched_at", "image_verify_generation", "job_name", "drain_started_at"
    return in_state(
        event,
        state,
        message,
        **dict.fromkeys((*fields, "pods_blocking_drain", "claims_blocking_reset")),
        **more,
    )


def failed(spec: RecoverySpec, event: RecoveryEvent, why: str) -> RecoveryEvent:
    state = EventState.FAILED if event.retry_count >= spec.max_retries else EventState.WAITING_APPROVAL
    past = [*(event.past_jobs or ()), *filter(None, [event.job_name])][-10:] or None
    return unapproved(event, state, why, retry_count=event.retry_count + 1, past_jobs=past)


def _matches(spec: Json, gpu: Gpu) -> bool:
    pci = gpu.pci
    ids = {
        "deviceId": pci.device_id,
        "subDeviceId": pci.subsystem_device_id,
        "subVendorId": pci.subsystem_vendor_id,
    }
    is_for_nvidia = spec.get("defaultResetType") == NVIDIA_RESET
    return is_for_nvidia == (gpu.vendor == NVIDIA) and all(
        spec[key] == pci_id(number) for key, number in ids.items() if spec.get(key)
    )


def _approval(
    spec: RecoverySpec, event: RecoveryEvent, node: NodeView, used: Collection[str | None]
) -> Approval | None:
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


def _need(slot: PhysicalGpuView, spec: RecoverySpec) -> tuple[str, str] | None:
    """The reason, and the type of recovery."""
    if not is_condition_true(slot.item, ConditionType.SELECTED):
        return None
    kinds = {*slot.faults, conditions_by_type(slot.item).get(ConditionType.HEALTHY, {}).get("reason")}
    if FaultKind.SURVIVABILITY in kinds:
        return "survivability-mode", REFLASH
    if FaultKind.WEDGED in kinds:
        return "gpu-wedged", spec.default_reset_type
    return (
        ("gpu-reset-required", NVIDIA_RESET) if vendor_of(spec) == NVIDIA and kinds & _RESET_CURES else None
    )
