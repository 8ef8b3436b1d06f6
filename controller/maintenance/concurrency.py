"""Decides whether a rollout's own limits let it start on one more node. The budget is checked elsewhere."""

from collections.abc import Mapping

from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance.rollout import Rollout
from gpuyard.domain.node_annotations import MaintenanceState

_MAX_NAMED = 5


def rollout_obstacle(rollout: Rollout, states: Mapping[str, MaintenanceState]) -> str | None:
    """Return why the rollout may not start on any further node."""
    strategy = rollout.strategy
    if strategy.paused:
        return strategy.paused
    active = {
        node: state.current
        for node, state in states.items()
        if state.current and state.current.owner == rollout.owner
    }
    failed = sorted(node for node, maintenance in active.items() if maintenance.failed)
    outcomes = list(
        filter(None, (state.outcome(rollout.owner, rollout.revision) for state in states.values()))
    )
    passed = [outcome for outcome in outcomes if not outcome.failure]
    canaries_left = strategy.canaries - sum(outcome.proven for outcome in passed)
    if canaries_left > 0 and failed:
        return f"the canary {failed[0]} has failed"
    if strategy.stops_at_failure and failed:
        return f"{failed[0]} has failed"
    if strategy.stops_at_failure and len(passed) < len(outcomes):
        return "another node has failed"
    if strategy.hold_after_canaries and len(passed) + len(active) >= strategy.canaries:
        return "the rollout is held after its canary"
    if 0 < canaries_left <= len(active):
        return f"the canaries come first: {', '.join(sorted(active)[:_MAX_NAMED])}"
    if strategy.max_parallel is not None and len(active) >= strategy.max_parallel:
        return f"the rollout is at its limit of nodes in progress, which is {strategy.max_parallel}"
    return None


def node_obstacle(rollout: Rollout, node: NodeView, unavailable: int, state: MaintenanceState) -> str | None:
    """Return why the rollout may not start on this node. `unavailable` counts among the rollout's nodes."""
    if state.current:
        return f"the node is in the maintenance {state.current.owner}"
    if not node.ready and rollout.tasks[node.name].needs_ready_node:
        return "the node is not ready"
    limit = rollout.strategy.max_unavailable
    # A node that is cordoned already adds nothing to the count.
    if limit is not None and unavailable >= limit and not node.unschedulable:
        return f"{unavailable} of the pool's nodes are cordoned or not ready, and maxUnavailable is {limit}"
    return None
