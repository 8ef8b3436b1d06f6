"""Leaves alone the resources that this release cannot parse, as after a rollback."""

from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import ValidationError

from gpuyard.api.json_types import Json
from gpuyard.controller.framework.status import write_status
from gpuyard.controller.maintenance.rollout import FleetSnapshot, Rollout, RolloutStrategy
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import Kind

_MAX_REASON = 900


def unreadable_reason(error: ValidationError, *prefix: str) -> str:
    """It quotes no value, which may be a secret."""
    problems = [f"{'.'.join(map(str, (*prefix, *e['loc'])))}: {e['msg']:.200}" for e in error.errors()]
    return f"nothing is changed, since {'; '.join(problems)}"[:_MAX_REASON]


@dataclass(frozen=True)
class UnreadableResource:
    kind: Kind
    item: Json
    owner: str
    """Its work in the Nodes' records has this owner, or owners below it."""
    reason: str

    def __str__(self) -> str:
        return f"the {self.kind.name} {self.item['metadata']['name']} cannot be read: {self.reason}"

    async def add_message(self, client: Client, most: int) -> None:
        """The rest of the status stays, since the release that wrote it may come back."""
        status = self.item.get("status", {})
        if (messages := status.get("messages", []))[-1:] != [self.reason]:
            await write_status(
                client, self.kind, self.item, status | {"messages": [*messages, self.reason][-most:]}
            )


def held_rollouts(view: FleetSnapshot, resources: Iterable[UnreadableResource]) -> list[Rollout]:
    """With no rollout, the engine would give a node back half done, and forget which nodes are done."""
    owners = {owner for record in view.states.values() for owner in record.done}
    owners |= {record.current.owner for record in view.states.values() if record.current}
    return [
        Rollout(owner, "", "", RolloutStrategy(), {}, _no_action, held=str(resource))
        for resource in resources
        for owner in sorted(owners)
        if f"{owner}/".startswith(f"{resource.owner}/")
    ]


async def _no_action(*_: object) -> None:
    """A held rollout has no tasks."""
