"""Shows remediation in Events, in metrics and in the ClusterPolicy's condition.

An attempt's message may name a tenant's pods, so none of these quotes it.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from prometheus_client import Metric

from gpuyard.api.gpuremediation.names import BREAKER_OPEN, Outcome, State, Step
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.gpuremediation.breaker import BreakerState
from gpuyard.controller.gpuremediation.inputs import Remediation
from gpuyard.domain.metric_families import counter, gauge
from gpuyard.domain.text import join_truncated
from gpuyard.kube.kinds import CLUSTER_POLICY
from gpuyard.kube.objects import GenericObject
from gpuyard.runtime.events import EventRecorder, node_reference

_MAX_NAMED = 5
_RESUME = "no step starts until you run `kubectl gpu remediation resume`"


def policy_condition(remediations: Collection[Remediation], breaker: BreakerState) -> ConditionResult:
    if breaker.is_open:
        return ConditionResult("False", BREAKER_OPEN, f"{breaker.cause}; {_RESUME}")
    stuck = sorted(
        f"{one.card.node}/{one.card.slot} ({one.status.reason})"
        for one in remediations
        if one.status.state is State.NEEDS_ATTENTION
    )
    if stuck:
        message = f"these GPUs need a person: {join_truncated(stuck, _MAX_NAMED)}"
        return ConditionResult("False", "NeedsAttention", f"{message}; see `kubectl gpu remediation list`")
    return ConditionResult("True", "Watching", "the circuit breaker is closed")


class RemediationReporter:
    def __init__(self, events: EventRecorder) -> None:
        self._events = events
        self._attempts: Counter[tuple[Step, Outcome]] = Counter()

    def changed(self, before: Remediation | None, after: Remediation) -> None:
        status = after.status
        earlier = before.status if before else None
        for attempt in status.attempts:
            if attempt.outcome and not (earlier and attempt in earlier.attempts):
                self._attempts[attempt.step, attempt.outcome] += 1
        if earlier and (earlier.state, earlier.step_id) == (status.state, status.step_id):
            return
        node = node_reference(after.card.node)
        gpu = _describe(after)
        match status.state:
            case State.WAITING_FOR_APPROVAL:
                message = f"the step {status.step} of {gpu} waits for approval"
                self._events.warning("GPURemediationNeedsApproval", message, node)
            case State.NEEDS_ATTENTION:
                self._events.warning(
                    "GPURemediationNeedsAttention", f"{gpu} needs a person ({status.reason})", node
                )
            case State.MARKED:
                message = f"{gpu} is marked for replacement: {status.message}"
                self._events.warning("GPUMarkedForReplacement", message, node)
            case State.REPAIRED:
                self._events.normal("GPURepaired", f"{gpu} is back in service: {status.message}", node)
            case State.RELEASED:
                self._events.normal("GPURemediationReleased", f"{gpu} was released by a person", node)

    def switched_off(self, remediation: Remediation) -> None:
        if remediation.status.held:
            message = f"{_describe(remediation)} is no longer held, and remediation is off"
            self._events.warning("GPURemediationReleased", message, node_reference(remediation.card.node))

    def breaker_changed(self, policy: GenericObject, before: BreakerState, after: BreakerState) -> None:
        metadata = policy["metadata"]
        subject = {"apiVersion": CLUSTER_POLICY.api_version, "kind": CLUSTER_POLICY.name}
        subject |= {"name": metadata["name"], "uid": metadata["uid"]}
        if after.is_open and after != before:
            self._events.warning("GPURemediationHalted", f"{after.cause}; {_RESUME}", subject)
        elif before.is_open and not after.is_open:
            self._events.normal("GPURemediationResumed", "a person has closed the circuit breaker", subject)

    def metrics(self, remediations: Collection[Remediation], *, halted: bool) -> Iterator[Metric]:
        # A card that was removed and the card that took its slot may have the same labels.
        states = Counter(
            (one.card.node, one.card.slot, one.status.state.value, one.status.reason or "")
            for one in remediations
            if not one.status.state.has_ended
        )
        names = "node", "slot", "state", "reason"
        yield gauge(
            "gpuyard_controller_remediations",
            "GPURemediations that have not ended, by the GPU's place and by state.",
            [(dict(zip(names, values, strict=True)), count) for values, count in states.items()],
        )
        yield gauge(
            "gpuyard_controller_remediation_circuit_breaker_open",
            "1 while remediation has stopped, because too many nodes failed at once.",
            [({}, int(halted))],
        )
        yield counter(
            "gpuyard_controller_remediation_attempts_total",
            "Remediation attempts that have ended, by step and outcome.",
            [
                ({"step": step.value, "outcome": outcome.value}, count)
                for (step, outcome), count in self._attempts.items()
            ],
        )


def _describe(remediation: Remediation) -> str:
    card = remediation.card
    return f"GPU {card.slot} (serial {card.serial})" if card.serial else f"GPU {card.slot}"
