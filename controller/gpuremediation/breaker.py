"""The circuit breaker, which stops remediation when too much of the fleet fails at once.

So many failures more likely have one cause, such as a driver or a program, which no reboot would remove.
"""

from collections.abc import Iterable
from typing import Literal

from pydantic import ValidationError

from gpuyard.api.fields import Model
from gpuyard.api.gpuremediation.names import BREAKER_ANNOTATION
from gpuyard.api.timestamps import parse_timestamp, timestamp
from gpuyard.controller.gpuremediation.cards import REPAIR_ACTIONS
from gpuyard.controller.gpuremediation.inputs import Inputs, Remediation
from gpuyard.domain.text import join_truncated

_MAX_NAMED = 5


class BreakerState(Model):
    """The format of the ClusterPolicy's annotation."""

    version: Literal[1] = 1
    cause: str = ""
    """Why the circuit breaker is open. It is empty while it is closed."""
    resumed: float = 0
    """When a person last closed it. The faults from before then do not open it again."""

    @property
    def is_open(self) -> bool:
        return bool(self.cause)


def parse_breaker(annotation: str | None) -> BreakerState:
    try:
        return BreakerState.model_validate_json(annotation or "{}")
    except ValidationError:
        return BreakerState(
            cause=f"the policy's annotation {BREAKER_ANNOTATION} is not a record of version 1"
        )


def resumed(state: BreakerState, now: float) -> BreakerState:
    return BreakerState(resumed=now) if state.is_open else state


def next_state(state: BreakerState, remediations: Iterable[Remediation], inputs: Inputs) -> BreakerState:
    if state.is_open:
        return state
    settings = inputs.settings.circuit_breaker
    failing = {
        remediation.card.node
        for remediation in remediations
        if inputs.now - parse_timestamp(remediation.status.started_at) <= settings.window_seconds
        and any(
            fault.action in REPAIR_ACTIONS and parse_timestamp(fault.since) > state.resumed
            for fault in remediation.status.faults
        )
    }
    limit = settings.limit(len(inputs.snapshot.gpus_by_node))
    if len(failing) <= limit:
        return state
    nodes = join_truncated(sorted(failing), _MAX_NAMED)
    return BreakerState(
        cause=f"at {timestamp(inputs.now)}, GPUs had failed on {len(failing)} nodes within "
        f"{settings.window_seconds} s ({nodes}), and the limit is {limit}"
    )
