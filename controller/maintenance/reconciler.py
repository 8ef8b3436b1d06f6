"""Collects the rollouts of every source, and has the state machine carry them out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from prometheus_client import Metric

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.disruption.budget import shared_budget
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.maintenance import kmm_modules, mig_reset
from gpuyard.controller.maintenance.blocked_nodes import BlockedNodeCache
from gpuyard.controller.maintenance.jobs import JobRunner
from gpuyard.controller.maintenance.kmm_rollout import KernelModuleRollouts
from gpuyard.controller.maintenance.rollout import Rollout, WaitReasons
from gpuyard.controller.maintenance.runtime_pods import RESTORE
from gpuyard.controller.maintenance.runtime_rollout import RuntimeRollouts
from gpuyard.controller.maintenance.snapshot import FleetSnapshot, stored_states
from gpuyard.controller.maintenance.source import RolloutSource
from gpuyard.controller.maintenance.state_machine import AdvanceResult, MaintenanceStateMachine
from gpuyard.controller.maintenance.steps import NodeSteps
from gpuyard.domain.metric_families import gauge
from gpuyard.domain.node_annotations import MaintenanceState
from gpuyard.domain.text import join_truncated
from gpuyard.kube.kinds import DAEMON_SET, KMM_MODULE, NODE

MAINTENANCE_READY = "MaintenanceReady"
"""The ClusterPolicy has this condition only while something is wrong."""
DEBOUNCE = 4
"""No pod waits for maintenance, and each reconcile reads every node."""

_POLL_SECONDS = 0.5
_BLOCKED_POLL_SECONDS = 2
_POLL_SECONDS_PER_GPU = 0.0002
_MAX_NAMED = 3
# A policy's deletion waits for the runtimes to be restored and for KMM's driver to be unloaded.
_PART_OF_POLICY_DELETION = (RESTORE, kmm_modules.OWNER)


class MaintenanceReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "maintenance", resync_seconds=30, longest_wait=context.client.timeout * 12)
        budget = context.get(shared_budget)
        self._machine = MaintenanceStateMachine(
            self.client, budget, context.events, lambda node: self.cache.record_write(NODE, node)
        )
        self._budget = budget
        self._jobs = JobRunner(self.client, context.installation.namespace)
        self._blocked_nodes = BlockedNodeCache()
        self._runtimes = context.get(RuntimeRollouts)
        self._kernel_module = KernelModuleRollouts(context)
        self._sources: list[RolloutSource] = [
            self._runtimes,
            mig_reset.MigResetRollouts(context),
            self._kernel_module,
        ]
        self._wait_handlers: list[Callable[[], None]] = []
        self._result = AdvanceResult()
        self._problem: ConditionResult | None = None
        self._may_have_jobs = True
        cache = self.cache
        self.watch(cache.policy, cache.nodes, cache.physical_gpus, cache.runtime_pods, debounce=DEBOUNCE)
        self.watch(cache.objects(KMM_MODULE), debounce=DEBOUNCE, required=False)
        self.cache.on_spec_change(DAEMON_SET, partial(self.trigger, DEBOUNCE))
        budget.on_release(self.trigger)

    def add_source(self, source: RolloutSource) -> None:
        self._sources.append(source)

    @property
    def wait_reasons(self) -> WaitReasons:
        return self._result.waiting

    def on_wait_reasons_change(self, handler: Callable[[], None]) -> None:
        self._wait_handlers.append(handler)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            # Another replica may work on the nodes before this one leads again.
            self._result = AdvanceResult()
            self._problem = None
            self._may_have_jobs = True

    async def reconcile(self) -> None:
        await self._machine.refresh({node.name: node for node in self.cache.nodes.values()})
        sources = [source for source in self._sources if self.cache.policy.spec or source.runs_without_policy]
        if not all(source.is_up_to_date() for source in sources):
            self.loop.requeue_after(_POLL_SECONDS)
            return
        has_remains = self._machine.states or self._may_have_jobs or self._budget.disrupted
        if not has_remains and not any(source.has_work() for source in sources):
            self._publish(AdvanceResult(), ())
            return

        snapshot = FleetSnapshot.from_cache(self.context, self._machine.states)
        rollouts: list[Rollout] = []
        for source in sorted(sources, key=lambda source: source.priority):
            rollouts += [_under_policy(rollout, snapshot) for rollout in await source.rollouts(snapshot)]
        steps = NodeSteps(self.context, snapshot, self._blocked_nodes)
        self._publish(
            await self._machine.advance(rollouts, snapshot.nodes, snapshot.max_disrupted_nodes, steps),
            rollouts,
        )

        def job_owners() -> Iterator[str]:
            yield from (rollout.owner for rollout in rollouts)
            for source in sources:
                yield from source.job_owners(snapshot)

        if self._may_have_jobs or rollouts:
            # A source may create a Job for its rollout at any time, such as to check an image.
            self._may_have_jobs = await self._jobs.prune(job_owners) or bool(rollouts)
        if self._machine.active_nodes or self._runtimes.is_observing:
            self.loop.requeue_after(poll_interval(self.context))
        elif self._result.blocked:
            self.loop.requeue_after(poll_interval(self.context, _BLOCKED_POLL_SECONDS))

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        return failure_condition(self) or ({MAINTENANCE_READY: self._problem} if self._problem else {})

    def metrics(self) -> Iterable[Metric]:
        counts: Counter[tuple[str, str]] = Counter()
        for state in stored_states(self.cache.nodes.values()).values():
            if state.current:
                step = "Failed" if state.current.failed else state.current.step.value
                counts[state.current.owner.partition("/")[0], step] += 1
        yield gauge(
            "gpuyard_controller_maintenance_nodes",
            "Nodes in maintenance, by work and step.",
            [({"work": work, "step": step}, count) for (work, step), count in counts.items()],
        )

    def teardown_blocker(self) -> str | None:
        for node, state in stored_states(self.cache.nodes.values()).items():
            # The policy's own teardown waits for the runtimes to be restored.
            if state.current and state.current.owner != RESTORE:
                return f"deletion waits for the maintenance of {node}"
        return self._kernel_module.teardown_blocker()

    async def tear_down(self, spec: PolicySpec) -> None:
        await self._jobs.prune(lambda: ())

    def _publish(self, result: AdvanceResult, rollouts: Sequence[Rollout]) -> None:
        has_changed = result.waiting != self._result.waiting
        self._result = result
        self._problem = _failed_nodes(self._machine.states, rollouts) or _blocked_nodes(result)
        self._runtimes.update_delay(result.waiting)
        if has_changed:
            for handler in self._wait_handlers:
                handler()


def poll_interval(context: Context, least: float = _POLL_SECONDS) -> float:
    """Return how long to pause while waiting for a pod or a Job, which the cache does not watch."""
    return least + context.cache.physical_gpus.size * _POLL_SECONDS_PER_GPU


def failure_condition(reconciler: Reconciler) -> dict[str, ConditionResult]:
    if not reconciler.failure:
        return {}
    return {MAINTENANCE_READY: ConditionResult("False", "Failing", reconciler.failure)}


def _under_policy(rollout: Rollout, snapshot: FleetSnapshot) -> Rollout:
    """Apply the policy's pause, and leave time for all of its validation stages."""
    strategy = rollout.strategy
    paused = strategy.paused
    if snapshot.policy_terminating and rollout.owner not in _PART_OF_POLICY_DELETION:
        paused = "the policy is being deleted"
    elif snapshot.spec.disruption.paused:
        paused = "all maintenance is paused"
    timeout = max(strategy.validation_timeout, snapshot.spec.validation.longest_seconds)
    return replace(rollout, strategy=replace(strategy, paused=paused, validation_timeout=timeout))


def _failed_nodes(
    states: Mapping[str, MaintenanceState], rollouts: Sequence[Rollout]
) -> ConditionResult | None:
    # Other work reports the nodes that have failed and been returned in a status of its own.
    unreported = {rollout.owner for rollout in rollouts if rollout.owner.startswith(mig_reset.OWNER_PREFIX)}
    failures = {}
    for node, state in states.items():
        for owner, outcome in state.done.items():
            if outcome.failure and owner in unreported:
                failures[node] = f"{node}: {owner}: {outcome.failure}"
        if state.current and state.current.failed:
            failures[node] = f"{node}: {state.current.owner}: {state.current.blocker}"
    if not failures:
        return None
    return ConditionResult(
        "False", "NodesFailed", "; ".join(failures[node] for node in sorted(failures)[:_MAX_NAMED])
    )


def _blocked_nodes(result: AdvanceResult) -> ConditionResult | None:
    blocked = [
        f"{owner} cannot start on {node}: {pods}" for (owner, node), pods in sorted(result.blocked.items())
    ]
    return ConditionResult("False", "Blocked", join_truncated(blocked, _MAX_NAMED, "; ")) if blocked else None
