"""Says in the policy what the agents find that their nodes or the cluster lack."""

from gpuyard.controller.plan import NOT_YET, Component, Plan, Verdict
from gpuyard.controller.snapshot import Snapshot


def plan(snapshot: Snapshot) -> Plan:
    if snapshot.notices is None:
        return NOT_YET
    if not (notices := sorted(snapshot.notices.items())):
        return Plan()
    lines = (
        f"on {min(nodes)}{f' and {len(nodes) - 1} more' * (len(nodes) > 1)}, {nodes[min(nodes)]}"
        for _, nodes in notices
    )
    reason = notices[0][0] if notices[0][0].isalpha() and notices[0][0].isascii() else "Lacking"
    return Plan(verdict=Verdict("False", reason, ". ".join(lines)))


COMPONENT = Component("NodesCapable", [], plan)
