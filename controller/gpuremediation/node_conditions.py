"""The Node condition with which a cloud's repair controller learns that remediation has given up."""

from collections.abc import Collection

from gpuyard.api.gpuremediation.names import State
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.gpuremediation.cards import CardIndex
from gpuyard.controller.gpuremediation.inputs import Remediation, is_enabled
from gpuyard.controller.gpuremediation.scheduling import NODE_DID_NOT_RETURN
from gpuyard.controller.maintenance.snapshot import FleetSnapshot


def wanted_conditions(
    snapshot: FleetSnapshot, remediations: Collection[Remediation], *, halted: bool
) -> dict[str, ConditionResult]:
    """Return the condition of each Node that should have one.

    The condition can get a node deleted, so no further node gets it while nothing else may start either.
    """
    if not is_enabled(snapshot):
        return {}
    marked = [one.card for one in remediations if one.status.state is State.MARKED]
    index = CardIndex(snapshot, marked)
    cards: dict[str, list[str]] = {}
    for card in marked:
        found = index.locate(card)
        if found and found.is_selected:
            serial = f" (serial {card.serial})" if card.serial else ""
            cards.setdefault(found.node.name, []).append(f"{found.gpu.address}{serial}")

    conditions = {
        one.card.node: ConditionResult(
            "True", NODE_DID_NOT_RETURN, "the node has not come back from a reboot"
        )
        for one in remediations
        if one.status.reason == NODE_DID_NOT_RETURN and one.card.node in snapshot.nodes
    }
    for node, names in cards.items():
        message = f"these GPUs are marked for replacement: {', '.join(sorted(names))}"
        conditions[node] = ConditionResult("True", State.MARKED.value, message)
    if halted or snapshot.spec.disruption.paused:
        return {node: one for node, one in conditions.items() if snapshot.nodes[node].replacement_condition}
    return conditions
