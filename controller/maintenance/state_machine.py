"""Takes nodes through maintenance, one step at a time.

All of its state is in the Nodes' annotations and in the disruption budget, so a new controller goes on where
the last one stopped. A node is reserved in the budget before its annotation is written, and until that has
been removed.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gpuyard.api.errors import GpuyardError
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.disruption.budget import Cause, DisruptionBudget
from gpuyard.controller.maintenance.concurrency import node_obstacle, rollout_obstacle
from gpuyard.controller.maintenance.node_patch import state_annotation, state_of, transition_patch
from gpuyard.controller.maintenance.rollout import (
    MaintenanceFailed,
    MaintenancePostponed,
    NodeTask,
    Rollout,
    RolloutStrategy,
)
from gpuyard.controller.maintenance.snapshot import EMPTY_STATE, stored_states
from gpuyard.controller.maintenance.validation_run import validation_token
from gpuyard.domain.node_annotations import (
    ActiveMaintenance,
    MaintenanceOutcome,
    MaintenanceState,
    parse_maintenance_state,
    readable_maintenance_state,
)
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE
from gpuyard.kube.objects import Node
from gpuyard.runtime.events import EventRecorder, node_reference

log = logging.getLogger(__name__)

_CONCURRENT_NODES = 8
_MAX_BLOCKER = 1000
_MAX_NAMED = 5
_RELEASING_TIMEOUT = 300


class StepRunner(Protocol):
    async def run_step(self, node: str, active: ActiveMaintenance, rollout: Rollout) -> str | None:
        """Do what can be done of the node's step. Return what it waits for, or None once it is done."""

    async def start_blocker(self, node: str, rollout: Rollout) -> str | None:
        """Name the pods that must not be evicted, and so keep the work from starting."""

    async def unfinished_job(self, node: str) -> str | None:
        """Name a Job that has to end before the node may be returned to service."""

    def expected_gpus(self, node: str, vendor: str) -> list[str]:
        """Return the PCI addresses of the GPUs that are not known to be bad."""

    def passed_validation(self, node: str, vendor: str) -> bool:
        """Return whether the validation that has just ended has tested the vendor's GPUs, and passed."""


@dataclass
class AdvanceResult:
    """The nodes on which work could not start, by owner and node."""

    waiting: dict[tuple[str, str], str] = field(default_factory=dict)
    """The reason for each of them."""
    blocked: dict[tuple[str, str], str] = field(default_factory=dict)
    """Only those that wait for pods which must not be evicted."""


class _Transition(NamedTuple):
    active: ActiveMaintenance | None
    """None returns the node to service."""
    outcome: MaintenanceOutcome | None = None


_CANCELLED = _Transition(None)


class MaintenanceStateMachine:
    def __init__(
        self,
        client: Client,
        budget: DisruptionBudget,
        events: EventRecorder,
        update_cache: Callable[[Node], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`update_cache` is given each Node that is read or written, so that the cache is never behind."""
        self.states: dict[str, MaintenanceState] = {}
        """The state of each node that has one, as of `refresh` and the writes since."""
        self._client = client
        self._budget = budget
        self._events = events
        self._update_cache = update_cache
        self._clock = clock
        self._nodes: dict[str, Node] = {}
        """The Nodes in maintenance. A patch needs their taints and versions, which the cache lacks."""

    @property
    def active_nodes(self) -> list[str]:
        return [name for name, state in self.states.items() if state.current]

    async def refresh(self, nodes: Mapping[str, NodeView]) -> None:
        """Load every node's state. Call this before the rollouts for `advance` are made.

        A node that may be in maintenance is read from the API server, because a write to it may have been
        stored although its answer was lost.
        """
        states = stored_states(nodes.values())
        bodies: dict[str, Node] = {}

        async def read(name: str) -> None:
            states.pop(name, None)
            body = await self._client.get_or_none(NODE.path(name=name))
            if body:
                bodies[name] = body
                self._update_cache(body)
                state = readable_maintenance_state(state_annotation(body))
                if state:
                    states[name] = state

        reserved = await self._budget.nodes_disrupted_by(Cause.MAINTENANCE)
        await _for_each(read, {*reserved, *(name for name, state in states.items() if state.current)})
        self.states = states
        self._nodes = bodies

    async def advance(
        self, rollouts: Sequence[Rollout], nodes: Mapping[str, NodeView], limit: int, steps: StepRunner
    ) -> AdvanceResult:
        """Move the nodes in maintenance on, and then start further ones, in the order of `rollouts`."""
        by_owner = {rollout.owner: rollout for rollout in rollouts}
        touched = set(self.active_nodes)

        async def resume(name: str) -> None:
            await self._budget.reserve(name, Cause.MAINTENANCE, None)  # The ledger may have been deleted.
            await self._run_ready_steps(name, by_owner, steps)

        await _for_each(resume, touched)
        await self._budget.release(Cause.MAINTENANCE, lambda name, _: not self._state(name).current)

        result = AdvanceResult()
        for rollout in rollouts:
            if not rollout.tasks:
                continue
            obstacle = rollout_obstacle(rollout, self.states)
            unavailable = self._count_unavailable(rollout, nodes)
            for name in sorted(rollout.tasks.keys() & nodes.keys()):
                state = self._state(name)
                if state.current and state.current.owner == rollout.owner:
                    continue
                reason = obstacle or node_obstacle(rollout, nodes[name], unavailable, state)
                if not reason and name in touched:
                    reason = "the node has just come out of a maintenance"
                # A blocked node is neither reserved nor cordoned, so the nodes behind it go ahead.
                if not reason and await self._budget.has_room(name, limit):
                    reason = await steps.start_blocker(name, rollout)
                    if reason:
                        result.blocked[rollout.owner, name] = reason[:_MAX_BLOCKER]
                reason = reason or await self._reserve(nodes[name], limit)
                if reason:
                    result.waiting[rollout.owner, name] = reason
                    continue
                first = self._first_step(name, rollout, rollout.tasks[name], steps)
                await self._write(name, _Transition(first), by_owner)
                await self._run_ready_steps(name, by_owner, steps)
                touched.add(name)
                obstacle = rollout_obstacle(rollout, self.states)
                unavailable = self._count_unavailable(rollout, nodes)
        return result

    def _state(self, name: str) -> MaintenanceState:
        return self.states.get(name, EMPTY_STATE)

    def _count_unavailable(self, rollout: Rollout, nodes: Mapping[str, NodeView]) -> int:
        unavailable = set(self.active_nodes).intersection(rollout.nodes)
        for name in rollout.nodes:
            node = nodes.get(name)
            if node and (node.unschedulable or not node.ready):
                unavailable.add(name)
        return len(unavailable)

    async def _reserve(self, node: NodeView, limit: int) -> str | None:
        """Reserve the node in the budget and read it afresh. Return why its maintenance cannot start."""
        try:
            parse_maintenance_state(node.annotations.get(MAINTENANCE_ANNOTATION))
        except GpuyardError as error:
            return str(error)
        if not await self._budget.reserve(node.name, Cause.MAINTENANCE, limit):
            others = ", ".join(sorted(self._budget.disrupted)[:_MAX_NAMED]) or "nobody"
            return f"disruption.maxUnavailable is {limit}, and the budget is taken by {others}"
        body = await self._client.get_or_none(NODE.path(name=node.name))
        if not body or state_of(body) != self._state(node.name):
            return "the node has just changed"
        self._nodes[node.name] = body
        return None

    def _first_step(
        self,
        node: str,
        rollout: Rollout,
        task: NodeTask,
        steps: StepRunner,
        earlier: ActiveMaintenance | None = None,
    ) -> ActiveMaintenance:
        """A node that starts over remembers whose cordon it has, and which GPUs worked at the very start."""
        expected = earlier.expected if earlier else steps.expected_gpus(node, rollout.vendor)
        now = self._clock()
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
            heals=sorted(task.heals),
        )

    async def _run_ready_steps(self, name: str, by_owner: Mapping[str, Rollout], steps: StepRunner) -> None:
        """Run the node's steps until one has to wait, or the maintenance has ended."""
        while active := self._state(name).current:
            transition = await self._next(name, active, by_owner.get(active.owner), steps)
            await self._write(name, transition, by_owner)
            after = transition.active
            if after and after.step is active.step and after.since == active.since:
                return

    async def _next(
        self, name: str, active: ActiveMaintenance, rollout: Rollout | None, steps: StepRunner
    ) -> _Transition:
        if rollout and rollout.held:
            return _waiting(active, rollout.held)
        task = rollout.tasks.get(name) if rollout else None
        if rollout and task and not _must_start_over(active, rollout):
            return await self._run_step(name, active, rollout, steps)
        blocker = await steps.unfinished_job(name)
        if blocker:
            return _waiting(active, blocker)
        if rollout and task:
            return _Transition(self._first_step(name, rollout, task, steps, active))
        return _CANCELLED

    async def _run_step(
        self, name: str, active: ActiveMaintenance, rollout: Rollout, steps: StepRunner
    ) -> _Transition:
        """A failed node that is kept still runs its step, and so goes on once its blocker has gone."""
        strategy = rollout.strategy
        try:
            blocker = await steps.run_step(name, active, rollout)
            if blocker:
                return self._wait_or_time_out(active, strategy, blocker[:_MAX_BLOCKER])
        except MaintenancePostponed:
            return _CANCELLED
        except MaintenanceFailed as failure:
            message = str(failure)[:_MAX_BLOCKER]
            if strategy.keeps_failed:
                changes = {"blocker": message, "failed": True, "retry": rollout.retry}
                return _Transition(active.model_copy(update=changes))
            return _Transition(None, _outcome(active, failure=message))
        for step in strategy.steps:
            # Only a timeout of Evicting leads to Draining.
            if not active.step.reached(step) and step is not MaintenanceStep.DRAINING:
                return self._enter(active, step)
        proven = active.step is MaintenanceStep.VALIDATING and steps.passed_validation(name, active.vendor)
        return _Transition(None, _outcome(active, proven=proven))

    def _wait_or_time_out(
        self, active: ActiveMaintenance, strategy: RolloutStrategy, blocker: str
    ) -> _Transition:
        timeout = _timeout(strategy, active.step)
        if not timeout or self._clock() - active.since < timeout:
            return _waiting(active, blocker)
        if active.step is MaintenanceStep.WAITING_FOR_JOBS:
            return self._enter(active, MaintenanceStep.EVICTING)
        if active.step is MaintenanceStep.EVICTING and strategy.node_drain:
            return self._enter(active, MaintenanceStep.DRAINING)
        raise MaintenanceFailed(f"after {timeout} s of {active.step}: {blocker}")

    def _enter(self, active: ActiveMaintenance, step: MaintenanceStep) -> _Transition:
        changes = {"step": step, "since": self._clock(), "blocker": "", "failed": False}
        return _Transition(active.model_copy(update=changes))

    async def _write(self, name: str, transition: _Transition, by_owner: Mapping[str, Rollout]) -> None:
        active, outcome = transition
        before = state_of(self._nodes[name])
        done = {owner: earlier for owner, earlier in before.done.items() if owner in by_owner}
        if before.current and not active:
            done.pop(before.current.owner, None)
            if outcome:
                done[before.current.owner] = outcome
        if active and active.owner in by_owner:
            strategy = by_owner[active.owner].strategy
        else:
            # Cancelled work may still wait for its Job. If it concerns no vendor, it had no cordon.
            strategy = RolloutStrategy(cordons=bool(active and active.vendor))
        after = MaintenanceState(current=active, done=done)
        patch = transition_patch(self._nodes[name], after, strategy.taint, cordons=strategy.cordons)
        if patch:
            written = await self._client.patch(NODE.path(name=name), patch)
            self._nodes[name] = written
            self.states[name] = state_of(written)
            self._update_cache(written)
            self._announce(name, before.current, transition)

    def _announce(self, name: str, before: ActiveMaintenance | None, transition: _Transition) -> None:
        after, outcome = transition
        node = node_reference(name)
        if after and (not before or before.step is not after.step):
            log.info("%s", after.step, extra={"node": name, "work": after.owner})
        if not before:
            if after:
                self._events.normal("GPUMaintenanceStarted", f"{after.owner} has started", node)
        elif after:
            if after.failed and not before.failed:
                self._events.warning(
                    "GPUMaintenanceFailed", f"{before.owner} has failed: {after.blocker}", node
                )
        elif outcome and outcome.failure:
            self._events.warning(
                "GPUMaintenanceFailed", f"{before.owner} has failed: {outcome.failure}", node
            )
        else:
            ending = "is done" if outcome else "was called off"
            self._events.normal("GPUMaintenanceEnded", f"{before.owner} {ending}", node)


def _waiting(active: ActiveMaintenance, blocker: str) -> _Transition:
    return _Transition(active.model_copy(update={"blocker": blocker[:_MAX_BLOCKER]}))


def _outcome(
    active: ActiveMaintenance, *, failure: str | None = None, proven: bool = False
) -> MaintenanceOutcome:
    validation = validation_token(active) if active.step is MaintenanceStep.VALIDATING else None
    return MaintenanceOutcome(
        revision=active.revision, failure=failure, proven=proven, step=active.step, validation=validation
    )


def _must_start_over(active: ActiveMaintenance, rollout: Rollout) -> bool:
    return rollout.revision != active.revision or (active.failed and rollout.retry != active.retry)


def _timeout(strategy: RolloutStrategy, step: MaintenanceStep) -> int:
    return {
        MaintenanceStep.WAITING_FOR_JOBS: strategy.job_timeout,
        MaintenanceStep.EVICTING: strategy.gpu_drain.timeout_seconds,
        # If the drain is switched off while it runs, the step fails at once.
        MaintenanceStep.DRAINING: strategy.node_drain.timeout_seconds if strategy.node_drain else 1,
        MaintenanceStep.RELEASING: _RELEASING_TIMEOUT,
        MaintenanceStep.ACTING: strategy.action_timeout,
        MaintenanceStep.RETURNING: strategy.return_timeout,
        MaintenanceStep.VALIDATING: strategy.validation_timeout,
    }[step]


async def _for_each(work: Callable[[str], Awaitable[None]], names: Collection[str]) -> None:
    """Work on several nodes at a time.

    One node's error holds up no other. It is raised at the end, so that nothing new starts on a guess.
    """
    remaining = iter(sorted(names))
    errors: list[GpuyardError] = []

    async def worker() -> None:
        for name in remaining:
            try:
                await work(name)
            except GpuyardError as error:
                errors.append(error)

    await asyncio.gather(*(worker() for _ in range(min(_CONCURRENT_NODES, len(names)))))
    if errors:
        raise errors[0]
