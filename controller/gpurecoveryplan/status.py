"""Computes a GPURecoveryPlan's status from its events."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuyard.api.gpurecoveryplan.crd import MAX_MESSAGES, EventState, RecoveryEvent, RecoveryStatus
from gpuyard.api.json_types import Json
from gpuyard.api.timestamps import timestamp


class Transition(NamedTuple):
    """An event that is new, has changed its state, or has begun another attempt."""

    before: RecoveryEvent | None
    after: RecoveryEvent


def plan_status(stored: RecoveryStatus, events: Sequence[RecoveryEvent]) -> tuple[Json, list[Transition]]:
    now = timestamp()
    unseen = {event.id: event for event in stored.events}
    messages = list(stored.messages)
    transitions = []
    listed = []
    for event in events:
        before = unseen.pop(event.id, None)
        if not before or before.state is not event.state or before.retry_count != event.retry_count:
            event = event.model_copy(update={"last_updated": now})
            detail = f", {event.state_message}" if event.state_message else ""
            messages.append(f"{now} {event.id}: {event.state}{detail}")
            transitions.append(Transition(before, event))
        listed.append(event.model_dump(mode="json", by_alias=True, exclude_none=True))
    messages += [f"{now} {event_id}: removed" for event_id in unseen]
    return {"state": _plan_state(events), "messages": messages[-MAX_MESSAGES:], "events": listed}, transitions


def _plan_state(events: Sequence[RecoveryEvent]) -> str:
    states = {event.state for event in events}
    if states & {EventState.FAILED, EventState.MISSING_FIRMWARE}:
        return "error"
    return "active" if states - {EventState.SUCCEEDED} else "idle"
