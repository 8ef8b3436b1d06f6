"""The recovery plans' metrics, under the names that Intel's operator has."""

from collections import Counter
from collections.abc import Iterator, Mapping

from gpuyard.api.gpurecoveryplan.crd import EventState, RecoveryEvent, RecoveryStatus
from gpuyard.controller.gpurecoveryplan.events import attempt
from gpuyard.domain.telemetry import Family, Series

_COUNTERS = {
    name: Family(f"gpu_recovery_{name}_total", "counter", text)
    for name, text in (
        ("events", "GPUs that came to need recovery."),
        ("attempts", "Recoveries that were approved."),
        ("outcomes", "Those that have ended."),
        ("overrides", "Approvals that chose another type."),
    )
}
_EVENTS = Family("gpu_recovery_events", "gauge", "A plan's events.")
_PLAN_STATE = Family("gpu_recovery_plan_state", "gauge", "1 for the state that a plan is in.")


class RecoveryMetrics:
    def __init__(self) -> None:
        self._counts = Counter[tuple[str, tuple[tuple[str, str], ...]]]()

    def count(self, plan: str, old: RecoveryEvent | None, event: RecoveryEvent) -> None:
        self._counts.update((name, tuple(labels.items())) for name, labels in _news(plan, old, event))

    def series(self, plans: Mapping[str, RecoveryStatus]) -> Iterator[Series]:
        yield from ((_COUNTERS[name], dict(labels), count) for (name, labels), count in self._counts.items())
        for plan, status in plans.items():
            yield _PLAN_STATE, {"plan": plan, "state": status.state or "idle"}, 1
            kinds = Counter((e.node_name, e.recovery_type.type, e.state.value) for e in status.events)
            for (node, type_, state), count in kinds.items():
                yield _EVENTS, {"plan": plan, "node": node, "type": type_, "state": state}, count


def _news(plan: str, old: RecoveryEvent | None, event: RecoveryEvent) -> Iterator[tuple[str, dict[str, str]]]:
    """What the counters count of one change."""
    type_, suggested = event.recovery_type.type, event.recovery_type.suggested_type
    if not old or old.state is EventState.SUCCEEDED:
        yield "events", {"plan": plan, "type": suggested, "reason": event.reason}
    if old and (event.state is EventState.SUCCEEDED or event.retry_count > old.retry_count):
        result = "succeeded" if event.state is EventState.SUCCEEDED else "failed"
        yield "outcomes", {"plan": plan, "type": old.recovery_type.type, "result": result}
    if event.approval_id and not (old and attempt(old) == attempt(event)):
        yield "attempts", {"plan": plan, "type": type_}
        if type_ != suggested:
            yield "overrides", {"plan": plan, "suggested_type": suggested, "chosen_type": type_}
