"""The recovery plans' metrics, under the names that the operator whose resource this is gives them."""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator

from prometheus_client import Counter, Metric

from gpuyard.api.gpurecoveryplan.crd import EventState
from gpuyard.controller.gpurecoveryplan.events import attempt_revision
from gpuyard.controller.gpurecoveryplan.plan import RecoveryPlan
from gpuyard.controller.gpurecoveryplan.status import Transition
from gpuyard.domain.metric_families import LabelledValue, gauge


class RecoveryMetrics:
    def __init__(self) -> None:
        self._events = _counter("events", "GPUs that came to need recovery.", "type", "reason")
        self._attempts = _counter("attempts", "Recovery attempts that were approved.", "type")
        self._outcomes = _counter("outcomes", "Recovery attempts that have ended.", "type", "result")
        self._overrides = _counter(
            "overrides",
            "Approvals that chose another type than the suggested one.",
            "suggested_type",
            "chosen_type",
        )

    def count(self, plan: str, transition: Transition) -> None:
        before, after = transition
        chosen = after.recovery_type.type
        suggested = after.recovery_type.suggested_type
        if not before or before.state is EventState.SUCCEEDED:
            self._events.labels(plan, suggested, after.reason).inc()
        if before and after.state is EventState.SUCCEEDED:
            self._outcomes.labels(plan, before.recovery_type.type, "succeeded").inc()
        elif before and after.retry_count > before.retry_count:
            self._outcomes.labels(plan, before.recovery_type.type, "failed").inc()
        if after.approval_id and not (before and attempt_revision(before) == attempt_revision(after)):
            self._attempts.labels(plan, chosen).inc()
            if chosen != suggested:
                self._overrides.labels(plan, suggested, chosen).inc()

    def collect(self, plans: Iterable[RecoveryPlan]) -> Iterator[Metric]:
        for counter in (self._events, self._attempts, self._outcomes, self._overrides):
            yield from counter.collect()
        plan_states: list[LabelledValue] = []
        events: list[LabelledValue] = []
        for plan in plans:
            plan_states.append(({"plan": plan.name, "state": plan.status.state or "idle"}, 1))
            tally = Tally(
                (event.node_name, event.recovery_type.type, event.state.value) for event in plan.status.events
            )
            for (node, type_, state), count in tally.items():
                events.append(({"plan": plan.name, "node": node, "type": type_, "state": state}, count))
        yield gauge("gpu_recovery_plan_state", "1 for the state that a GPURecoveryPlan is in.", plan_states)
        yield gauge("gpu_recovery_events", "The events in a GPURecoveryPlan's status.", events)


def _counter(name: str, documentation: str, *labels: str) -> Counter:
    return Counter(f"gpu_recovery_{name}_total", documentation, ["plan", *labels], registry=None)
