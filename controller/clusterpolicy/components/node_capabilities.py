"""The component that reports what the agents find lacking on their nodes or in the cluster."""

from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE, Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult


def plan(snapshot: Snapshot) -> Plan:
    if snapshot.notices is None:
        return WAITING_FOR_CACHE
    if not snapshot.notices:
        return Plan()
    sentences = []
    for _, message_by_node in sorted(snapshot.notices.items()):
        first_node = min(message_by_node)
        others = len(message_by_node) - 1
        nodes = f"{first_node} and {others} more" if others else first_node
        sentences.append(f"on {nodes}, {message_by_node[first_node]}")
    reason = min(snapshot.notices)
    # The reason comes from an agent, and one that the schema rejects would block the whole status.
    if not (reason.isalpha() and reason.isascii()):
        reason = "Lacking"
    return Plan(condition=ConditionResult("False", reason, ". ".join(sentences)))


COMPONENT = Component("NodesCapable", [], plan)
