"""Whether a rollout may start on one more node, apart from the budget."""

from collections.abc import Mapping

from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance.rollout import Rollout
from gpuyard.domain.node_annotations import MaintenanceState


def rollout_obstacle(rollout: Rollout, records: Mapping[str, MaintenanceState]) -> str | None:
    manner = rollout.strategy
    active = {n: r.current for n, r in records.items() if r.current and r.current.owner == rollout.owner}
    outcomes = list(filter(None, (r.outcome(rollout.owner, rollout.revision) for r in records.values())))
    passed = [outcome for outcome in outcomes if not outcome.failure]
    canaries_left = manner.canaries - sum(outcome.proven for outcome in passed)
    failed = sorted(name for name, own in active.items() if own.failed)
    if manner.paused:
        return manner.paused
    if canaries_left > 0 and failed:
        return f"the canary {failed[0]} has failed"
    if manner.stops_at_failure and failed:
        return f"{failed[0]} has failed"
    if manner.stops_at_failure and len(passed) < len(outcomes):
        return "another node has failed"
    if manner.hold_after_canaries and len(passed) + len(active) >= manner.canaries:
        return "the rollout is held after its canary"
    if 0 < canaries_left <= len(active):
        return f"the canaries come first: {', '.join(sorted(active)[:5])}"
    if manner.max_parallel is not None and len(active) >= manner.max_parallel:
        return f"{len(active)} of its nodes are under way, which is its limit"
    return None


def node_obstacle(rollout: Rollout, node: NodeView, unavailable: int, record: MaintenanceState) -> str | None:
    """`unavailable` counts among the rollout's nodes."""
    if record.current:
        return f"the node is in the maintenance {record.current.owner}"
    if not node.ready and rollout.tasks[node.name].needs_ready_node:
        return "the node is not ready"
    most = rollout.strategy.max_unavailable
    if most is not None and unavailable >= most and not node.unschedulable:
        return f"{unavailable} of its nodes are cordoned or not ready, and maxUnavailable is {most}"
    return None
