"""Says in the policy what the agents find that their nodes or the cluster lack."""

from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE, Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult


def plan(snapshot: Snapshot) -> Plan:
    if snapshot.notices is None:
        return WAITING_FOR_CACHE
    if not (notices := sorted(snapshot.notices.items())):
        return Plan()
    lines = (
        f"on {min(nodes)}{f' and {len(nodes) - 1} more' * (len(nodes) > 1)}, {nodes[min(nodes)]}"
        for _, nodes in notices
    )
    reason = notices[0][0] if notices[0][0].isalpha() and notices[0][0].isascii() else "Lacking"
    return Plan(condition=ConditionResult("False", reason, ". ".join(lines)))


COMPONENT = Component("NodesCapable", [], plan)
