"""Puts the engine, its kinds of work and validation together, as one chore."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import aiohttp

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.index import Index
from gpuyard.controller.cache.physicalgpu import group_by_node, names_in_use
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.clusterpolicy.components.runtimes import RESTORE
from gpuyard.controller.config import Installation
from gpuyard.controller.disruption.gpu_pods import Finder
from gpuyard.controller.disruption.reconciler import EvictionReconciler
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.gpudriver.reconciler import GpuDriverReconciler
from gpuyard.controller.gpufirmwareupdate.reconciler import GpuFirmwareUpdateReconciler
from gpuyard.controller.gpurecoveryplan.reconciler import GpuRecoveryPlanReconciler
from gpuyard.controller.maintenance import mig_reset
from gpuyard.controller.maintenance.jobs import JobRunner
from gpuyard.controller.maintenance.kmm_rollout import KernelModuleRollouts
from gpuyard.controller.maintenance.rollout import FleetSnapshot, Rollout, WaitReasons
from gpuyard.controller.maintenance.runtime_rollout import RuntimeRollouts
from gpuyard.controller.maintenance.state_machine import MaintenanceStateMachine, is_conflict
from gpuyard.controller.maintenance.steps import NodeSteps
from gpuyard.controller.validation.reconciler import ValidationReconciler
from gpuyard.controller.validation.runner import ValidationRunner
from gpuyard.domain import node_annotations
from gpuyard.domain.telemetry import Family, Series
from gpuyard.domain.text import join_truncated
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.runtime.events import EventRecorder, node_reference

_POLL_SECONDS, _BLOCKED_SECONDS = 0.5, 2
_RESYNC_SECONDS = 30
# A pass looks at every node.
_CONFLICT_SECONDS, _SECONDS_A_GPU = 0.1, 0.0002
_NO_POLICY = PolicySpec.model_validate({"resourceRegistration": "none"})
_NODES = Family("gpuyard_controller_maintenance_nodes", "gauge", "Nodes in maintenance, by work and step.")


class MaintenanceReconciler:
    def __init__(
        self,
        client: Client,
        observer: ClusterCache,
        warden: EvictionReconciler,
        events: EventRecorder,
        installation: Installation,
        changed: Callable[[], None],
    ) -> None:
        self.loop = ControlLoop("maintenance", self._pass, _RESYNC_SECONDS, longest_wait=client.timeout * 12)
        self._client = client
        self._observer = observer
        self._warden = warden
        self._events = events
        self._installation = installation
        self._changed = changed
        self._policy: tuple[PolicySpec | None, bool] | None = None
        self._jobs = JobRunner(client, installation.namespace)
        self._validator = ValidationRunner(client, installation.namespace)
        self._inspection = ValidationReconciler(client, self._validator)
        self._blocking: dict[str, list[str]] = {}
        self._kernel_module = KernelModuleRollouts(client, observer)
        observer.kmm_modules.on_change(lambda: observer.nudge(self.loop, leisure=4))
        self._drivers = GpuDriverReconciler(client, observer)
        self._firmware = GpuFirmwareUpdateReconciler(client, observer, self._jobs)
        self._recovery = GpuRecoveryPlanReconciler(client, observer, self._jobs, self._blocking)
        self.runtimes = RuntimeRollouts(client, observer, self._jobs, changed)
        self._engine: MaintenanceStateMachine | None = None
        self._unreported: set[str] = set()
        """The owners that have no status of their own."""
        self._said: ConditionResult | None = None
        self._has_jobs = self._has_pods = True
        indexes: list[Index[Any]] = [
            observer.nodes,
            observer.physical_gpus,
            observer.driver_pods,
            *self._resources,
        ]
        for index in (*indexes, observer.runtime_pods):
            index.on_change(lambda: observer.nudge(self.loop, leisure=4))

    @property
    def _resources(self) -> tuple[Index[Json], ...]:
        return self._observer.drivers, self._observer.firmware, self._observer.recovery

    def follow(self, spec: PolicySpec | None, *, leaving: bool) -> None:
        """While a policy is on its way out, nothing new is started. With none, all is given back."""
        if (spec, leaving) != self._policy:
            self._policy, self.runtimes.leaving = (spec, leaving), leaving
            self.loop.trigger()

    async def run(self) -> None:
        """On the leader."""
        try:
            async with aiohttp.ClientSession(auto_decompress=False) as session:
                finder = Finder(self._client, session, self._observer, self._installation.namespace)
                self._steps = NodeSteps(
                    self._client, finder, self._warden.evictor, self._jobs, self._validator, self._blocking
                )
                self._engine = MaintenanceStateMachine(
                    self._client, self._warden.budget, self._steps, self._tell
                )
                self._has_jobs = self._has_pods = self._drivers.has_sets = True
                await self.loop.run()
        finally:
            self._policy = self._engine = None

    def verdict(self) -> ConditionResult | None:
        """Only while there is anything to say."""
        if self.loop.problem not in (None, STARTING):
            return ConditionResult("False", "Failing", str(self.loop.problem))
        if found := [*self._drivers.unreadable, *self._firmware.unreadable, *self._recovery.unreadable]:
            return ConditionResult("False", "Invalid", str(found[0]))
        records = self._engine.states if self._engine else {}
        failed = {}
        for name, own in records.items():
            for owner, outcome in own.done.items():
                if outcome.failure and owner in self._unreported:
                    failed[name] = f"{owner}: {outcome.failure}"
            if own.current and own.current.failed:
                failed[name] = f"{own.current.owner}: {own.current.blocker}"
        if failed:
            return ConditionResult(
                "False", "NodesFailed", "; ".join(f"{n}: {why}" for n, why in sorted(failed.items())[:3])
            )
        if blocked := sorted(self._engine.blocked.items()) if self._engine else []:
            texts = [f"{owner} cannot start on {node}: {why}" for (owner, node), why in blocked]
            return ConditionResult("False", "Blocked", join_truncated(texts, 3, "; "))
        return None

    def holdup(self) -> str | None:
        """Why the policy cannot go yet."""
        if names := sorted(item["metadata"]["name"] for item in self._observer.drivers.values()):
            return f"deletion would leave GPUDrivers with no controller; delete first: {', '.join(names)}"
        for node in self._observer.nodes.values():
            if node.has_our_driver:
                return f"deletion waits for the driver on {node.name}, which goes once no pod has its GPUs"
            with suppress(GpuyardError):
                current = node_annotations.parse_maintenance_state(
                    node.annotations.get(MAINTENANCE_ANNOTATION)
                ).current
                if current and current.owner != RESTORE:  # Restoring a runtime is part of the deletion.
                    return f"deletion waits for the maintenance of {node.name}"
        return self._kernel_module.holdup()

    async def clear(self) -> None:
        self._policy = None
        await self.loop.run_and_wait()
        await self._drivers.clear(self._installation.namespace)
        await self._jobs.prune(())
        await self._validator.prune()
        for node in self._observer.nodes.values():
            await self._inspection.clear(node)

    def series(self) -> Iterator[Series]:
        currents = (
            [own.current for own in self._engine.states.values() if own.current] if self._engine else []
        )
        counts = Counter(
            (own.owner.partition("/")[0], "Failed" if own.failed else own.step.value) for own in currents
        )
        yield from ((_NODES, {"work": work, "step": step}, count) for (work, step), count in counts.items())
        yield from (*self._drivers.series(), *self._recovery.series())
        yield from self._inspection.series(self._observer.nodes.values())

    def _tell(self, node: str, reason: str, message: str) -> None:
        say = self._events.warning if reason == "Failed" else self._events.normal
        say(f"GPUMaintenance{reason}", message, node_reference(node))

    async def _pass(self) -> None:
        observer = self._observer
        if not (
            self._policy and self._engine and observer.physical_gpus.sync_count and observer.nodes.sync_count
        ):
            return
        if not (observer.driver_pods.sync_count and all(map(observer.knows, self._resources))):
            self.loop.requeue_after(_POLL_SECONDS)
            return
        try:
            await self._work(self._engine, *self._policy)
        except GpuyardError as error:
            if not is_conflict(error):
                raise
            self.loop.requeue_after(_CONFLICT_SECONDS)
        finally:
            if (verdict := self.verdict()) != self._said:
                self._said = verdict
                self._changed()

    async def _work(self, engine: MaintenanceStateMachine, spec: PolicySpec | None, leaving: bool) -> None:
        nodes = {node.name: node for node in self._observer.nodes.values()}
        await engine.refresh(nodes)
        has_work = self._drivers.has_sets or any(index.size for index in self._resources)
        has_work = has_work or self._kernel_module.has_work
        wanted = spec and (has_work or spec.validation.enabled or mig_reset.is_allowed(spec))
        traces = any(
            node.annotations or node.conditions or node.has_maintenance_marks for node in nodes.values()
        )
        traces = traces or self.runtimes.has_work()
        if not (wanted or traces or self._has_jobs or self._has_pods or self._warden.budget.disrupted):
            engine.blocked.clear()
            return
        self._steps.view = view = self._view(spec or _NO_POLICY, nodes, engine)
        sources = (self._recovery, self.runtimes, self._drivers, self._firmware) if spec else (self.runtimes,)
        resets = mig_reset.rollouts(view, self._jobs)
        self._unreported = {own.owner for own in resets}
        rollouts = [own for source in sources for own in await source.rollouts(view)] + resets
        rollouts = [_paused(rollout, view.spec, leaving=leaving) for rollout in rollouts]
        if spec:  # Unloading the driver is part of a policy's deletion, so that does not pause it.
            moves = await self._kernel_module.rollouts(view, leaving=leaving)
            rollouts += [_paused(rollout, spec, leaving=False) for rollout in moves]
        waiting: WaitReasons = await engine.advance(
            rollouts, nodes, view.spec.disruption.max_unavailable_nodes(len(view.gpus_by_node))
        )
        for source in sources:
            await source.report(view, waiting)
        validating = not leaving and await self._inspection.validate(view)
        if spec:
            await self._inspection.show(view)
        if self._has_pods or self._validator.running:
            self._has_pods = await self._validator.prune()
        if self._has_jobs or rollouts:
            self._has_jobs = await self._jobs.prune(
                [*(rollout.owner for rollout in rollouts), *self.runtimes.job_owners(view)]
            )
        polling = self._firmware.polling or self._recovery.polling or self.runtimes.polling
        if engine.active or validating or self._has_pods or polling:
            self.loop.requeue_after(_POLL_SECONDS + self._observer.physical_gpus.size * _SECONDS_A_GPU)
        elif engine.blocked:
            self.loop.requeue_after(_BLOCKED_SECONDS + self._observer.physical_gpus.size * _SECONDS_A_GPU)

    def _view(
        self, spec: PolicySpec, nodes: dict[str, NodeView], engine: MaintenanceStateMachine
    ) -> FleetSnapshot:
        slots = self._observer.physical_gpus.values()
        busy = names_in_use(slots, self._observer.claimed_gpus)
        return FleetSnapshot(spec, self._installation, nodes, group_by_node(slots), engine.states, busy)


def _paused(rollout: Rollout, spec: PolicySpec, *, leaving: bool) -> Rollout:
    """A policy's deletion waits for the runtimes to be restored, so it must not pause that."""
    if leaving and rollout.owner != RESTORE:
        return replace(rollout, strategy=replace(rollout.strategy, paused="the policy is being deleted"))
    if spec.disruption.paused:
        return replace(rollout, strategy=replace(rollout.strategy, paused="all maintenance is paused"))
    return rollout
