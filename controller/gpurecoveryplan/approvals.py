"""Matches a GPURecoveryPlan's approvals to its events. It does no I/O."""

import secrets
from collections.abc import Collection

from gpuyard.api.gpurecoveryplan.crd import REFLASH, Approval, ApprovalSelector, EventState, RecoveryEvent
from gpuyard.api.json_types import Json
from gpuyard.api.timestamps import timestamp
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.gpurecoveryplan.events import APPROVED_STATES, in_state
from gpuyard.controller.gpurecoveryplan.plan import RecoveryPlan


def marked_approvals(plan: RecoveryPlan) -> list[Json]:
    """Return the stored approvals, each with an ID, and with `consumed` set on those that were used."""
    used = _used_ids(plan)
    approvals = []
    for stored in plan.item["spec"].get("approvals", []):
        approval = {"id": f"app-{secrets.token_hex(4)}"} | stored
        if approval["id"] in used and not approval.get("persistent"):
            approval["consumed"] = True
        approvals.append(approval)
    return approvals


def with_approval(plan: RecoveryPlan, event: RecoveryEvent, node: NodeView | None) -> RecoveryEvent:
    """Start an attempt for an event that waits, if an approval covers it."""
    if event.state in (*APPROVED_STATES, EventState.SUCCEEDED) or not node:
        return event
    approval = _find_approval(plan, event, node)
    type_ = (
        approval.override.recovery_type
        if approval and approval.override
        else event.recovery_type.suggested_type
    )
    firmware = plan.spec.firmware
    if type_ == REFLASH and not (firmware and firmware.source.container_source):
        return in_state(event, EventState.MISSING_FIRMWARE, "set firmware.source.containerSource")
    if type_ not in plan.provider.recovery_types:
        return in_state(
            event, event.state, f"the approval chooses {type_}, which is for another vendor's GPUs"
        )
    if approval:
        return in_state(
            event,
            EventState.BLOCKED,
            None,
            approval_id=approval.id,
            approval_matched_at=timestamp(),
            recovery_type=event.recovery_type.model_copy(update={"type": type_}),
        )
    if event.state is EventState.MISSING_FIRMWARE:
        return in_state(event, EventState.WAITING_APPROVAL, None)
    return event


def _used_ids(plan: RecoveryPlan) -> Collection[str | None]:
    """An event can have an approval that has not been marked as consumed yet."""
    return {event.approval_id for event in plan.status.events}


def _find_approval(plan: RecoveryPlan, event: RecoveryEvent, node: NodeView) -> Approval | None:
    used = _used_ids(plan)
    available = [
        approval
        for approval in plan.spec.approvals
        if not approval.consumed and (approval.persistent or approval.id not in used)
    ]
    by_id = next((approval for approval in available if approval.event_id == event.id), None)
    # Once an event's retries are spent, only an approval that names it helps.
    if by_id or event.state is EventState.FAILED:
        return by_id
    return next((approval for approval in available if _selects(approval.selector, event, node)), None)


def _selects(selector: ApprovalSelector | None, event: RecoveryEvent, node: NodeView) -> bool:
    return (
        selector is not None
        and selector.recovery_type in (None, event.recovery_type.suggested_type)
        and selector.node_name in (None, node.name)
        and selector.node_selector.items() <= node.labels.items()
    )
