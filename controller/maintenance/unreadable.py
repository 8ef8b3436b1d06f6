"""Leaves alone the resources that this release cannot parse, as happens after a rollback."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpuyard.controller.framework.status import StatusWriter
from gpuyard.controller.maintenance.rollout import Rollout, RolloutStrategy
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import GenericObject


@dataclass(frozen=True)
class UnreadableResource:
    kind: Kind[GenericObject]
    item: GenericObject
    owner: str
    """The resource's work in the Nodes' annotations has this owner, or owners below it."""
    reason: str

    def __str__(self) -> str:
        return f"the {self.kind.name} {self.item['metadata']['name']} cannot be read: {self.reason}"

    async def add_message(self, writer: StatusWriter, max_messages: int) -> None:
        """The rest of the status stays, because the release that wrote it may come back."""
        status = self.item.get("status", {})
        messages = status.get("messages", [])
        if messages[-1:] != [self.reason]:
            await writer.write(
                self.kind, self.item, status | {"messages": [*messages, self.reason][-max_messages:]}
            )


def held_rollouts(snapshot: FleetSnapshot, resources: Iterable[UnreadableResource]) -> list[Rollout]:
    """Return rollouts that keep the resources' nodes as they are.

    Without a rollout, a node would be returned to service half done, and finished nodes would be forgotten.
    """
    rollouts = []
    for resource in resources:
        owners = {owner for state in snapshot.states.values() for owner in state.done}
        owners |= {state.current.owner for state in snapshot.states.values() if state.current}
        for owner in sorted(owners):
            if f"{owner}/".startswith(f"{resource.owner}/"):
                rollouts.append(Rollout(owner, "", "", RolloutStrategy(), {}, _no_action, held=str(resource)))
    return rollouts


async def _no_action(*_: object) -> None:
    """A held rollout has no tasks, so this is never called."""
