"""One pass: from the policy and the cluster as they are, to what should be."""

import time
from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus

from pydantic import ValidationError

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.controller import consumers
from gpuyard.controller.cache import managed_kinds
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.kopf_source import Watches
from gpuyard.controller.clusterpolicy import references, status, teardown
from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE, Component, Plan
from gpuyard.controller.clusterpolicy.components import agent_scheduling, gpu_classes, kmm, runtimes
from gpuyard.controller.clusterpolicy.components.registry import COMPONENTS
from gpuyard.controller.clusterpolicy.exporter_restarts import ExporterRestarter
from gpuyard.controller.clusterpolicy.mps_allocator import MpsAllocator
from gpuyard.controller.clusterpolicy.namespace_labels import label_patch
from gpuyard.controller.clusterpolicy.pod_rejections import PodRejectionFinder, with_rejections
from gpuyard.controller.clusterpolicy.policy_objects import PolicyObjects
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.clusterpolicy.status import READY
from gpuyard.controller.config import Installation, Settings
from gpuyard.controller.disruption.reconciler import EvictionReconciler
from gpuyard.controller.framework.apply import ApplyResult, apply_and_prune
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.gpupartitionlayout.reconciler import GpuPartitionLayoutReconciler
from gpuyard.controller.history.reconciler import HistoryReconciler
from gpuyard.controller.maintenance import unreadable
from gpuyard.controller.maintenance.reconciler import MaintenanceReconciler
from gpuyard.inventory.history.database import Database
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import is_terminating
from gpuyard.runtime.events import EventRecorder
from gpuyard.runtime.metrics import CallMetrics

_EVICTION = "EvictionReady"
_NO_POLICY = PolicySpec.model_validate({"resourceRegistration": Mode.NONE})
# For the pods that have claims, which matter only now and then, and for a kind that has no watch yet.
_POLL_SECONDS = 2
_REFERENCE_SECONDS = 10


class ClusterPolicyReconciler:
    def __init__(
        self,
        client: Client,
        installation: Installation,
        settings: Settings,
        events: EventRecorder,
        database: Database,
    ) -> None:
        self.loop = ControlLoop(
            "reconcile", self._pass, settings.resync_interval, longest_wait=client.timeout
        )
        self.observer = ClusterCache(client, installation, self.loop)
        mps_allocator = MpsAllocator(client, self.observer.claims, installation.namespace)
        self.watches = Watches(client, [*self.observer.indexes, mps_allocator.index])
        self.inventory = HistoryReconciler(
            client, self.observer, database, settings, installation.namespace, self.loop.trigger
        )
        self.warden = EvictionReconciler(
            client, self.observer, events, installation.namespace, self.loop.trigger
        )
        self.lifecycle = MaintenanceReconciler(
            client, self.observer, self.warden, events, installation, self.loop.trigger
        )
        self.restarts = ExporterRestarter(client, self.observer, events, installation.namespace)
        self.side_chores = (
            self.restarts.loop,
            mps_allocator.loop,
            GpuPartitionLayoutReconciler(client, self.observer).loop,
            self.observer.taint_rules.loop,
        )
        self.passes = CallMetrics("gpuyard_controller_reconcile", "passes over the policy", [{}])
        self._client = client
        self._installation = installation
        self._policies = PolicyObjects(client, events)
        self._refusals = PodRejectionFinder(client, installation.namespace, self.loop.trigger_after)
        self._namespace_path = kinds.NAMESPACE.path(name=installation.namespace)
        self._retry: str | None = None

    async def _pass(self) -> None:
        if not all(index.sync_count for index in self.observer.essential):
            return
        self._retry, began = None, time.monotonic()
        try:
            await self._reconcile(await self._policies.adopt_active())
        except ApiError as error:
            if error.status == HTTPStatus.CONFLICT:
                self.loop.trigger()
            else:
                self._retry = str(error)
        finally:
            self.passes.observe(seconds=time.monotonic() - began, errors=bool(self._retry))
        if self._retry:
            raise GpuyardError(self._retry)

    async def _reconcile(self, policy: Json | None) -> None:
        namespace, (spec, invalid) = await self._client.get(self._namespace_path), _read(policy)
        snapshot = await self.observer.snapshot(spec, namespace)
        snapshot = replace(snapshot, runtime_holdup=self.lifecycle.runtimes.holdup)
        own = [k for k in managed_kinds.CUSTOM_RESOURCE_KINDS if f"{k.plural}.{k.group}" in snapshot.crds]
        if not self.watches.cover([*own, *snapshot.managed]):
            self.loop.trigger_after(_POLL_SECONDS)
        if not invalid:
            self.inventory.follow(spec if policy else None)
            self.warden.follow(spec if policy and not is_terminating(policy) else None)
            self.lifecycle.follow(spec if policy else None, leaving=not policy or is_terminating(policy))
            self.restarts.daemons = snapshot.exporters
        if references.need_polling(snapshot.references):  # A watch would need the right to read every Secret.
            self.loop.requeue_after(_REFERENCE_SECONDS)
        if not policy:  # A node's own label may still say dra.
            await self._report_classes(replace(snapshot, nodes={}), ApplyResult())
        if not (policy or any(snapshot.managed.values())):
            await self._label(namespace, {})
            return
        leaving = not policy or is_terminating(policy)
        if leaving or agent_scheduling.deselected_nodes(snapshot):
            snapshot = replace(
                snapshot, consumers=await consumers.list_claim_consumers(self._client, snapshot.slices)
            )
        holdup = policy and leaving and self.lifecycle.holdup()
        if (leaving and snapshot.consumers) or holdup or agent_scheduling.stranded_consumers(snapshot):
            self.loop.trigger_after(_POLL_SECONDS)
        if leaving and not (holdup or consumers.workloads_only(snapshot.consumers)):
            await self._tear_down(policy, snapshot, namespace)
        elif policy and invalid:
            await self._policies.write_status(policy, {READY: invalid})
        elif policy:
            await self._label(namespace, self._installation.namespace_labels)
            await self._policies.write_status(
                policy, await self._build(policy, snapshot, leaving=leaving), snapshot
            )

    async def _build(self, policy: Json, snapshot: Snapshot, *, leaving: bool) -> dict[str, ConditionResult]:
        verdicts, earlier = {}, status.stored_conditions(policy)
        refusals = await self._refusals.find(snapshot.managed.get(kinds.DAEMON_SET, ()))
        for component in COMPONENTS:
            plan = component.plan(snapshot)
            outcome = await self._converge(component, plan, snapshot)
            refused = [
                r for r in refusals if kinds.DAEMON_SET in component.kinds and component.owns(r.daemon_set)
            ]
            refusals = [refusal for refusal in refusals if refusal not in refused]
            judged = with_rejections(_judge(plan, outcome), refused)
            if verdict := earlier.get(component.condition_type) if plan is WAITING_FOR_CACHE else judged:
                verdicts[component.condition_type] = verdict
            if component is gpu_classes.COMPONENT:
                await self._report_classes(snapshot, outcome)
        verdicts |= await self.inventory.verdicts(earlier)
        if snapshot.spec.health.evict_pods and (verdict := self.warden.verdict or earlier.get(_EVICTION)):
            verdicts[_EVICTION] = verdict
        # The DaemonSets that no component owns are those of the GPUDrivers.
        if verdict := with_rejections(self.lifecycle.verdict(), refusals):
            verdicts["MaintenanceReady"] = verdict
        verdicts[status.CRD_CURRENT] = status.crd_condition(snapshot)
        essential = {c.condition_type for c in COMPONENTS if c.essential}
        ready = status.readiness(snapshot, verdicts, essential, earlier.get(READY))
        if leaving:
            tenants = consumers.workloads_only(snapshot.consumers)
            ready = (
                teardown.claims_in_use(tenants)
                if tenants
                else ConditionResult("False", "NodesInUse", self.lifecycle.holdup() or "")
            )
        return {READY: ready} | verdicts

    async def _report_classes(self, snapshot: Snapshot, outcome: ApplyResult) -> None:
        def trouble(name: str) -> str | None:
            unread = snapshot.unreadable.get(kinds.DEVICE_CLASS)
            return gpu_classes.obstacle(snapshot) or unread or outcome.problem_with(kinds.DEVICE_CLASS, name)

        await self.observer.roster.report(snapshot.gpu_classes or (), trouble, gpu_classes.note(snapshot))

    async def _tear_down(self, policy: Json | None, snapshot: Snapshot, namespace: Json) -> None:
        async def remove(component: Component) -> list[str]:
            plan = kmm.leaving(snapshot) if component is kmm.COMPONENT else Plan()
            return (await self._converge(component, plan, snapshot)).failures

        await self._converge(runtimes.COMPONENT, restoring := runtimes.restoring(snapshot), snapshot)
        waiting = restoring.condition or await teardown.remove_objects(self._client, snapshot, remove)
        if not policy:  # Slices may then be those of agents that run on their hosts.
            return
        if waiting := waiting or await teardown.remove_slices(self._client, snapshot):
            self.loop.trigger_after(_POLL_SECONDS)
            await self._policies.write_status(policy, {READY: waiting})
        else:
            await self.inventory.clear(snapshot.spec)
            await self.lifecycle.clear()
            await self.warden.budget.remove()
            await self._label(namespace, {})
            await self._policies.set_finalizer(policy, wanted=False)

    async def _converge(self, component: Component, plan: Plan, snapshot: Snapshot) -> ApplyResult:
        if plan.frozen:
            return ApplyResult()
        if errors := [snapshot.unreadable[kind] for kind in component.kinds if kind in snapshot.unreadable]:
            # The remains of a Kueue that we were never asked to use are no trouble of ours.
            if not (component.essential or component.plan(snapshot).condition):
                return ApplyResult()
            self._retry = errors[0]
            return ApplyResult(failures=errors[:1])
        stored = {
            kind: [
                i
                for i in snapshot.managed[kind]
                if component.owns(i) and not i["metadata"]["name"].startswith(tuple(plan.kept_prefixes))
            ]
            for kind in component.kinds
            if kind in snapshot.managed
        }
        outcome = await apply_and_prune(self._client, stored, plan.objects)
        self._retry = outcome.retryable_error or self._retry
        return outcome

    async def _label(self, namespace: Json, labels: Mapping[str, str]) -> None:
        if patch := label_patch(namespace, labels):
            await self._client.patch(self._namespace_path, patch)


def _judge(plan: Plan, outcome: ApplyResult) -> ConditionResult | None:
    if outcome.failures:
        return ConditionResult("False", "ApplyFailed", "; ".join(outcome.failures))
    verdict = (outcome.wrote and plan.condition_after_write) or plan.condition
    if not (verdict and outcome.foreign):
        return verdict
    note = f"left alone, as gpuyard did not make it: {', '.join(outcome.foreign)}"
    if plan.accepts_foreign_objects:
        return replace(verdict, message=f"{verdict.message}; {note}")
    return ConditionResult("False", "NameTaken", note + (f"; {verdict.message}" if verdict.is_error else ""))


def _read(policy: Json | None) -> tuple[PolicySpec, ConditionResult | None]:
    """Only another release's CRD lets an invalid policy in."""
    try:
        return PolicySpec.model_validate(policy.get("spec")) if policy else _NO_POLICY, None
    except ValidationError as error:
        return _NO_POLICY, ConditionResult("False", "Invalid", unreadable.unreadable_reason(error, "spec"))
