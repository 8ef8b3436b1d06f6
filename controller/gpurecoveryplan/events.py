"""Finds the GPUs that need recovery, and moves their events from one state to another. It does no I/O."""

import hashlib
import re
from collections.abc import Iterator, Sequence

from gpuyard.api.gpurecoveryplan.crd import MAX_STATE_MESSAGE, EventState, RecoveryEvent, RecoverySpec
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.maintenance.recovery_plans import needed_recovery, plan_matches
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.digest import digest
from gpuyard.kube.conditions import is_condition_true
from gpuyard.vendors.maintenance_lookup import recovery_providers

APPROVED_STATES = (EventState.BLOCKED, EventState.DRAINING, EventState.IN_PROGRESS)

_MAX_NODE_IN_ID = 26
_MAX_PAST_JOBS = 10
_FIELDS_OF_AN_ATTEMPT = (
    "approval_id",
    "approval_matched_at",
    "image_verify_generation",
    "job_name",
    "drain_started_at",
    "pods_blocking_drain",
    "claims_blocking_reset",
)


def needed_events(
    snapshot: FleetSnapshot, spec: RecoverySpec, older_specs: Sequence[Json]
) -> Iterator[RecoveryEvent]:
    """Return a new event for each of the plan's GPUs that needs recovery now.

    A GPU belongs to the oldest plan that matches it. `older_specs` are as they are stored, since one may be
    unreadable.
    """
    provider = recovery_providers()[spec.default_reset_type]
    stored = spec.stored()
    for node in snapshot.gpus_by_node:
        for view in snapshot.vendor_gpus(node, provider.vendor):
            gpu = view.gpu
            needed = needed_recovery(spec, view) if gpu and plan_matches(stored, gpu) else None
            if gpu and needed and not any(plan_matches(older, gpu) for older in older_specs):
                yield RecoveryEvent.model_validate(
                    {
                        "id": event_id(node, needed.type, gpu.address),
                        "nodeName": node,
                        "gpuBDF": gpu.address,
                        "reason": needed.reason,
                        "recoveryType": {"type": needed.type, "suggestedType": needed.type},
                        "state": EventState.WAITING_APPROVAL,
                    }
                )


def event_id(node: str, type_: str, address: str) -> str:
    if len(node) > _MAX_NODE_IN_ID:
        node = f"{node[: _MAX_NODE_IN_ID - 7]}-{hashlib.sha256(node.encode()).hexdigest()[:6]}"
    return f"evt-{node}-{type_}-{re.sub('[:.]', '-', address.removeprefix('0000:'))}"


def attempt_revision(event: RecoveryEvent) -> str:
    """Return the revision of the maintenance that carries out the event's present attempt."""
    return digest(event.approval_id, event.approval_matched_at, event.retry_count)


def is_health_unknown(snapshot: FleetSnapshot, event: RecoveryEvent) -> bool:
    """A GPU whose driver is released, or is not up, reports no fault whether it has one or not."""
    for view in snapshot.gpus_at(event.node_name, [event.gpu_bdf]):
        if view.gpu and view.gpu.on_bus and is_condition_true(view.item, ConditionType.SELECTED):
            return not is_condition_true(view.item, ConditionType.DRIVER_READY)
    return False


def in_state(event: RecoveryEvent, state: EventState, message: str | None, **fields: object) -> RecoveryEvent:
    state_message = message[:MAX_STATE_MESSAGE] if message else None
    return event.model_copy(update={"state": state, "state_message": state_message, **fields})


def without_approval(
    event: RecoveryEvent, state: EventState, message: str, **fields: object
) -> RecoveryEvent:
    return in_state(event, state, message, **dict.fromkeys(_FIELDS_OF_AN_ATTEMPT), **fields)


def after_failure(spec: RecoverySpec, event: RecoveryEvent, message: str) -> RecoveryEvent:
    state = EventState.FAILED if event.retry_count >= spec.max_retries else EventState.WAITING_APPROVAL
    past_jobs = list(event.past_jobs or ())
    if event.job_name:
        past_jobs.append(event.job_name)
    return without_approval(
        event,
        state,
        message,
        retry_count=event.retry_count + 1,
        past_jobs=past_jobs[-_MAX_PAST_JOBS:] or None,
    )
