"""Takes nodes through maintenance, a step at a time. All that it knows is on the Nodes and in the budget.

A node has its place in the budget before its record is written, and until that has been removed.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Protocol

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.disruption.budget import DisruptionBudget
from gpuyard.controller.maintenance import concurrency, node_patch
from gpuyard.controller.maintenance.rollout import (
    EMPTY_STATE,
    MaintenanceFailed,
    MaintenancePostponed,
    NodeTask,
    Rollout,
    RolloutStrategy,
    WaitReasons,
)
from gpuyard.domain import node_annotations as records
from gpuyard.domain.node_annotations import ActiveMaintenance, MaintenanceOutcome, MaintenanceState
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE

log = logging.getLogger(__name__)

CAUSE = "maintenance"

_AT_ONCE = 8
_MAX_BLOCKER = 1000
_VALIDATING_SECONDS = 900
_RELEASING_SECONDS = 300


class StepRunner(Protocol):
    async def work(self, node: str, current: ActiveMaintenance, rollout: Rollout) -> str | None:
        """Do what there is to do of its step. Returns what it waits for, or raises Failure."""

    async def blocker(self, node: str, rollout: Rollout) -> str | None:
        """Names the pods that must not be evicted, and so keep the work from starting."""

    async def unfinished(self, node: str) -> str | None:
        """Something that was begun, and must not be walked away from."""

    def sound(self, node: str, vendor: str) -> list[str]:
        """The cards that are not known to be bad."""

    def is_proven(self, node: str, vendor: str) -> bool:
        """By the validation that has just ended."""


class MaintenanceStateMachine:
    def __init__(
        self,
        client: Client,
        budget: DisruptionBudget,
        steps: StepRunner,
        tell: Callable[[str, str, str], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`tell` is given a node, a reason and a message."""
        self.states: dict[str, MaintenanceState] = {}
        """Of the nodes that have one, as of `look` and our own writes since."""
        self.blocked: dict[tuple[str, str], str] = {}
        """By owner and node, the pods that kept work from starting in the last `advance`."""
        self._client = client
        self._budget = budget
        self._steps = steps
        self._tell = tell
        self._clock = clock
        self._fresh: dict[str, Json] = {}

    async def refresh(self, nodes: Mapping[str, NodeView]) -> None:
        """A watch may lag behind our writes, so a node is read afresh until it has caught up."""
        self.states.clear()
        for name, node in nodes.items():
            with suppress(GpuyardError):  # Its work says so, once it has any.
                if text := node.annotations.get(MAINTENANCE_ANNOTATION):
                    self.states[name] = records.parse_maintenance_state(text)
        lagging = (
            name for name, body in self._fresh.items() if name in nodes and not _agree(body, nodes[name])
        )
        involved = {*lagging, *await self._budget.nodes_disrupted_by(CAUSE), *self.active}

        async def read(name: str) -> None:
            self.states.pop(name, None)
            if body := await self._client.get_or_none(NODE.path(name=name)):
                fresh[name] = body
                with suppress(GpuyardError):
                    self.states[name] = node_patch.state_of(body)

        fresh: dict[str, Json] = {}
        await _each(read, involved)
        self._fresh = fresh

    @property
    def active(self) -> list[str]:
        return [name for name, record in self.states.items() if record.current]

    async def advance(
        self, rollouts: Sequence[Rollout], nodes: Mapping[str, NodeView], limit: int
    ) -> WaitReasons:
        """After `look`. Whoever made the rollouts has seen the records as they were then."""
        by_owner, under_way = {rollout.owner: rollout for rollout in rollouts}, set(self.active)

        async def go_on(name: str) -> None:
            await self._budget.reserve(name, CAUSE, None)  # In case the ledger was lost.
            await self._go_on(name, by_owner)

        await _each(go_on, under_way)
        await self._budget.release(CAUSE, lambda name, _: not self.states.get(name, EMPTY_STATE).current)
        waiting: dict[tuple[str, str], str] = {}
        blocked: dict[tuple[str, str], str] = {}
        for rollout in rollouts:
            obstacle, unavailable = self._obstacle(rollout, nodes)
            for name in sorted(rollout.tasks.keys() & nodes.keys()):
                record = self.states.get(name, EMPTY_STATE)
                if record.current and record.current.owner == rollout.owner:
                    continue
                why = obstacle or concurrency.node_obstacle(rollout, nodes[name], unavailable, record)
                why = why or ("it has just been given back" if name in under_way else None)
                # A blocked node takes no place and no cordon, so the nodes behind it go ahead.
                if not why and await self._budget.has_room(name, limit):
                    why = await self._steps.blocker(name, rollout)
                    blocked |= {(rollout.owner, name): why[:_MAX_BLOCKER]} if why else {}
                if why := why or await self._admit(nodes[name], rollout, by_owner, limit):
                    waiting[rollout.owner, name] = why
                else:
                    obstacle, unavailable = self._obstacle(rollout, nodes)
                    under_way.add(name)
        self.blocked = blocked
        return waiting

    def _obstacle(self, rollout: Rollout, nodes: Mapping[str, NodeView]) -> tuple[str | None, int]:
        if not rollout.tasks:
            return None, 0
        out = {
            name
            for name in rollout.nodes
            if (own := nodes.get(name)) and (own.unschedulable or not own.ready)
        }
        return concurrency.rollout_obstacle(rollout, self.states), len(
            out | set(self.active).intersection(rollout.nodes)
        )

    async def _admit(
        self, node: NodeView, rollout: Rollout, by_owner: Mapping[str, Rollout], limit: int
    ) -> str | None:
        try:
            records.parse_maintenance_state(node.annotations.get(MAINTENANCE_ANNOTATION))
        except GpuyardError as error:
            return str(error)
        if not await self._budget.reserve(node.name, CAUSE, limit):
            taken = ", ".join(sorted(self._budget.disrupted)[:5]) or "nobody"
            return f"disruption.maxUnavailable is {limit}, and the budget is taken by {taken}"
        body = await self._client.get_or_none(NODE.path(name=node.name))
        if not body or node_patch.state_of(body) != self.states.get(node.name, EMPTY_STATE):
            return "the node has just changed"
        self._fresh[node.name] = body
        current = self._begin(node.name, rollout, rollout.tasks[node.name])
        await self._write(node.name, current, None, by_owner)
        await self._go_on(node.name, by_owner)
        return None

    def _begin(
        self, node: str, rollout: Rollout, task: NodeTask, earlier: ActiveMaintenance | None = None
    ) -> ActiveMaintenance:
        """Starting over keeps the cordon's owner, and what worked before anything was touched."""
        expected, now = (
            earlier.expected if earlier else self._steps.sound(node, rollout.vendor),
            self._clock(),
        )
        return ActiveMaintenance(
            owner=rollout.owner,
            revision=rollout.revision,
            vendor=rollout.vendor,
            step=rollout.strategy.steps[0],
            started=now,
            since=now,
            retry=rollout.retry,
            cordoned=bool(earlier and earlier.cordoned),
            taint=earlier.taint if earlier else None,
            subject=task.subject,
            slots=list(task.slots),
            expected=sorted({*expected, *task.heals}),
        )

    async def _go_on(self, name: str, by_owner: Mapping[str, Rollout]) -> None:
        """Through as many steps as are ready."""
        while current := self.states[name].current:
            after, outcome = await self._next(name, current, by_owner.get(current.owner))
            await self._write(name, after, outcome, by_owner)
            if after and after.since == current.since and after.step is current.step:
                return

    async def _next(
        self, name: str, current: ActiveMaintenance, rollout: Rollout | None
    ) -> tuple[ActiveMaintenance | None, MaintenanceOutcome | None]:
        if rollout and rollout.held:
            return _with(current, blocker=rollout.held[:_MAX_BLOCKER]), None
        task = rollout and rollout.tasks.get(name)
        stands = (
            rollout
            and rollout.revision == current.revision
            and not (current.failed and rollout.retry != current.retry)
        )
        if not (rollout and task and stands):
            if blocker := await self._steps.unfinished(name):
                return _with(current, blocker=blocker), None
            return (self._begin(name, rollout, task, current) if rollout and task else None), None
        try:
            if blocker := await self._steps.work(name, current, rollout):
                return self._blocked(current, rollout, blocker[:_MAX_BLOCKER]), None
        except MaintenancePostponed:
            return None, None
        except MaintenanceFailed as failure:
            if rollout.strategy.keeps_failed:
                return _with(
                    current, blocker=str(failure)[:_MAX_BLOCKER], failed=True, retry=rollout.retry
                ), None
            return None, MaintenanceOutcome(revision=current.revision, failure=str(failure)[:_MAX_BLOCKER])
        # Only a timeout of Evicting leads to Draining.
        later = (
            s
            for s in rollout.strategy.steps
            if not current.step.reached(s) and s is not MaintenanceStep.DRAINING
        )
        if following := next(later, None):
            return self._entering(current, following), None
        proven = current.step is MaintenanceStep.VALIDATING and self._steps.is_proven(name, current.vendor)
        return None, MaintenanceOutcome(revision=current.revision, proven=proven)

    def _blocked(self, current: ActiveMaintenance, rollout: Rollout, blocker: str) -> ActiveMaintenance:
        """A node that has failed goes on by itself once its blocker has gone."""
        manner = rollout.strategy
        seconds = {
            MaintenanceStep.WAITING_FOR_JOBS: manner.job_timeout,
            MaintenanceStep.EVICTING: manner.gpu_drain.timeout_seconds,
            MaintenanceStep.DRAINING: manner.node_drain.timeout_seconds if manner.node_drain else 1,
            MaintenanceStep.RELEASING: _RELEASING_SECONDS,
            MaintenanceStep.ACTING: manner.action_timeout,
            MaintenanceStep.RETURNING: manner.return_timeout,
            MaintenanceStep.VALIDATING: _VALIDATING_SECONDS,
        }[current.step]
        if not seconds or self._clock() - current.since < seconds:
            return _with(current, blocker=blocker)
        if current.step is MaintenanceStep.WAITING_FOR_JOBS:
            return self._entering(current, MaintenanceStep.EVICTING)
        if current.step is MaintenanceStep.EVICTING and manner.node_drain:
            return self._entering(current, MaintenanceStep.DRAINING)
        raise MaintenanceFailed(f"after {seconds} s of {current.step}: {blocker}")

    def _entering(self, current: ActiveMaintenance, step: MaintenanceStep) -> ActiveMaintenance:
        return _with(current, step=step, since=self._clock(), blocker="", failed=False)

    async def _write(
        self,
        name: str,
        current: ActiveMaintenance | None,
        outcome: MaintenanceOutcome | None,
        by_owner: Mapping[str, Rollout],
    ) -> None:
        before = node_patch.state_of(self._fresh[name])
        done = {owner: own for owner, own in before.done.items() if owner in by_owner}
        if before.current and not current:
            done.pop(before.current.owner, None)
            done |= {before.current.owner: outcome} if outcome else {}
        rollout = by_owner.get(current.owner) if current else None
        after = MaintenanceState(current=current, done=done)
        # Work that was called off may still wait for its Job. If it concerns no vendor, it had no cordon.
        manner = rollout.strategy if rollout else RolloutStrategy(cordons=bool(current and current.vendor))
        if change := node_patch.transition_patch(
            self._fresh[name], after, manner.taint, cordons=manner.cordons
        ):
            self._fresh[name] = await self._client.patch(NODE.path(name=name), change)
            self.states[name] = node_patch.state_of(self._fresh[name])
            self._report(name, before.current, current, outcome)

    def _report(
        self,
        name: str,
        before: ActiveMaintenance | None,
        after: ActiveMaintenance | None,
        outcome: MaintenanceOutcome | None,
    ) -> None:
        if after and (not before or before.step is not after.step):
            log.info("%s", after.step, extra={"node": name, "work": after.owner})
        if after and not before:
            self._tell(name, "Started", f"{after.owner} has started")
        elif before and (
            why := after.blocker
            if after and after.failed and not before.failed
            else outcome and outcome.failure
        ):
            self._tell(name, "Failed", f"{before.owner} has failed: {why}")
        elif before and not after:
            self._tell(name, "Ended", f"{before.owner} {'is done' if outcome else 'was called off'}")


def is_conflict(error: GpuyardError) -> bool:
    """Somebody else wrote first. The next pass starts from what they left."""
    return isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT


def _with(current: ActiveMaintenance, **changes: Any) -> ActiveMaintenance:
    return current.model_copy(update=changes)


def _agree(body: Json, node: NodeView) -> bool:
    return bool(
        body["metadata"].get("annotations", {}).get(MAINTENANCE_ANNOTATION)
        == node.annotations.get(MAINTENANCE_ANNOTATION)
    )


async def _each(work: Callable[[str], Awaitable[None]], names: Collection[str]) -> None:
    """One node's trouble holds up no other. It is raised at the end, so that nothing starts on a guess."""
    due, errors = iter(sorted(names)), list[GpuyardError]()

    async def worker() -> None:
        for name in due:
            try:
                await work(name)
            except GpuyardError as error:
                errors.append(error)

    await asyncio.gather(*(worker() for _ in range(min(_AT_ONCE, len(names)))))
    if errors:
        raise errors[0]
