"""Reconciles the ClusterPolicy.

Each reconcile takes a snapshot of the cluster, asks every component for a plan, applies the difference, and
writes the policy's status. When the policy is deleted, it removes everything in a safe order instead.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from http import HTTPStatus

from prometheus_client import Metric
from pydantic import ValidationError

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy import references, status, teardown
from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE
from gpuyard.controller.clusterpolicy.components import agent_scheduling
from gpuyard.controller.clusterpolicy.components.registry import COMPONENTS
from gpuyard.controller.clusterpolicy.namespace_labels import label_patch
from gpuyard.controller.clusterpolicy.plan_applier import PlanApplier
from gpuyard.controller.clusterpolicy.pod_rejections import PodRejectionFinder, with_rejections
from gpuyard.controller.clusterpolicy.policy_objects import PolicyObjects
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.clusterpolicy.snapshot_reader import SnapshotReader
from gpuyard.controller.clusterpolicy.status import READY
from gpuyard.controller.consumers import list_claim_consumers, workloads_only
from gpuyard.controller.framework.apply_condition import condition_after_apply
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.domain.unreadable import unreadable_reason
from gpuyard.kube import kinds
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import is_terminating
from gpuyard.kube.objects import GenericObject
from gpuyard.runtime.metrics import CallMetrics

_NO_POLICY = PolicySpec.model_validate({"resourceRegistration": Mode.NONE})
_MAINTENANCE_READY = "MaintenanceReady"
# Neither the pods that have claims nor the Secrets and ConfigMaps that a policy names cause a trigger.
_CLAIM_POLL_SECONDS = 2
_REFERENCE_POLL_SECONDS = 10
# A listing that fails causes no trigger either.
_SYNC_POLL_SECONDS = 0.5


class ClusterPolicyReconciler(Reconciler):
    has_standby_metrics = True

    def __init__(self, context: Context) -> None:
        super().__init__(context, "reconcile", resync_seconds=context.settings.resync_interval)
        self._policies = PolicyObjects(context)
        self._snapshots = SnapshotReader(context, self.trigger)
        self._rejections = PodRejectionFinder(
            context.client, context.installation.namespace, self.loop.trigger_after
        )
        self._timings = CallMetrics("gpuyard_controller_reconcile", "reconciles of the policy", [{}])
        self.cache.on_spec_change(kinds.CLUSTER_POLICY, self.trigger)
        context.reconcilers.on_conditions_change(self.trigger)

    def metrics(self) -> Iterable[Metric]:
        return self._timings.collect()

    async def reconcile(self) -> None:
        if not (self._snapshots.has_synced and self.cache.objects(kinds.CLUSTER_POLICY).has_synced):
            self.loop.requeue_after(_SYNC_POLL_SECONDS)
            return
        started = time.monotonic()
        applier = PlanApplier(self.context)
        failed = False
        try:
            await self._reconcile(await self._policies.adopt_active(), applier)
            if applier.retryable_error:
                raise GpuyardError(applier.retryable_error)
        except GpuyardError as error:
            failed = not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT)
            raise
        finally:
            self._timings.observe(seconds=time.monotonic() - started, errors=failed)

    async def _reconcile(self, policy: GenericObject | None, applier: PlanApplier) -> None:
        spec, invalid = _read_spec(policy)
        snapshot = await self._snapshots.read(spec)
        if references.need_polling(snapshot.references):
            self.loop.requeue_after(_REFERENCE_POLL_SECONDS)
        if not policy:
            await self._remove_leftovers(snapshot, applier)
            return

        waiting = None
        if is_terminating(policy):
            snapshot = await self._with_consumers(snapshot)
            waiting = self._deletion_blocker(snapshot)
            if not waiting:
                await self._tear_down(policy, snapshot, applier)
                return
        elif agent_scheduling.deselected_nodes(snapshot):
            snapshot = await self._with_consumers(snapshot)
        if waiting or agent_scheduling.stranded_consumers(snapshot):
            self.loop.trigger_after(_CLAIM_POLL_SECONDS)

        if invalid:
            await self._policies.write_status(policy, {READY: invalid})
            return
        # While a deletion waits, everything goes on working.
        await self._label_namespace(self.context.installation.namespace_labels)
        stored = status.stored_conditions(policy)
        results = await self._apply_components(snapshot, applier, stored)
        essential = {component.condition_type for component in COMPONENTS if component.essential}
        ready = waiting or status.readiness(snapshot, results, essential, stored.get(READY))
        await self._policies.write_status(policy, {READY: ready} | results, snapshot)

    async def _apply_components(
        self, snapshot: Snapshot, applier: PlanApplier, stored: Mapping[str, ConditionResult]
    ) -> dict[str, ConditionResult]:
        """Apply each component's plan, and return every condition except `Ready`."""
        results: dict[str, ConditionResult | None] = {}
        rejections = await self._rejections.find(snapshot.objects(kinds.DAEMON_SET))
        for component in COMPONENTS:
            plan = component.plan(snapshot)
            applied = await applier.apply(component, plan, snapshot)
            rejected = []
            if kinds.DAEMON_SET in component.kinds:
                rejected = [rejection for rejection in rejections if component.owns(rejection.daemon_set)]
                rejections = [rejection for rejection in rejections if rejection not in rejected]
            if plan is WAITING_FOR_CACHE:
                results[component.condition_type] = stored.get(component.condition_type)
                continue
            planned = (applied.wrote and plan.condition_after_write) or plan.condition
            result = condition_after_apply(planned, applied, accepts_foreign=plan.accepts_foreign_objects)
            results[component.condition_type] = with_rejections(result, rejected)
        results.update(self.context.reconcilers.conditions(stored))
        # The DaemonSets that no component owns are those of the GPUDrivers.
        results[_MAINTENANCE_READY] = with_rejections(results.get(_MAINTENANCE_READY), rejections)
        results[status.CRD_CURRENT] = status.crd_condition(snapshot)
        return {name: result for name, result in results.items() if result}

    def _deletion_blocker(self, snapshot: Snapshot) -> ConditionResult | None:
        """Return the `Ready` condition of a deleted policy whose teardown may not start yet."""
        workloads = workloads_only(snapshot.consumers)
        if workloads:
            return teardown.claims_in_use(workloads)
        blocker = self.context.reconcilers.teardown_blocker()
        return ConditionResult("False", "NodesInUse", blocker) if blocker else None

    async def _tear_down(self, policy: GenericObject, snapshot: Snapshot, applier: PlanApplier) -> None:
        waiting = await teardown.remove_objects(self.client, snapshot, applier)
        waiting = waiting or await teardown.remove_slices(self.client, snapshot)
        if waiting:
            self.loop.trigger_after(_CLAIM_POLL_SECONDS)
            await self._policies.write_status(policy, {READY: waiting})
            return
        async with self.context.reconcilers.torn_down(snapshot.spec):
            await self._label_namespace({})
            await self._policies.set_finalizer(policy, wanted=False)

    async def _remove_leftovers(self, snapshot: Snapshot, applier: PlanApplier) -> None:
        """Clean up after a policy that went without a teardown, because its finalizer was removed by hand.

        ResourceSlices stay, because without a policy they may belong to agents that run on their hosts.
        """
        if not any(snapshot.managed.values()):
            await self._label_namespace({})
            return
        snapshot = await self._with_consumers(snapshot)
        if snapshot.consumers:
            self.loop.trigger_after(_CLAIM_POLL_SECONDS)
        if not workloads_only(snapshot.consumers):
            await teardown.remove_objects(self.client, snapshot, applier)

    async def _with_consumers(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, consumers=await list_claim_consumers(self.client, snapshot.slices))

    async def _label_namespace(self, labels: Mapping[str, str]) -> None:
        namespace = self._snapshots.namespace
        patch = label_patch(namespace, labels) if namespace else None
        if patch:
            path = kinds.NAMESPACE.path(name=self.context.installation.namespace)
            self.cache.record_write(kinds.NAMESPACE, await self.client.patch(path, patch))


def _read_spec(policy: GenericObject | None) -> tuple[PolicySpec, ConditionResult | None]:
    """Return the spec, and the `Ready` condition if it is invalid. Only another release's CRD admits that."""
    if not policy:
        return _NO_POLICY, None
    try:
        return PolicySpec.model_validate(policy.get("spec")), None
    except ValidationError as error:
        return _NO_POLICY, ConditionResult("False", "Invalid", unreadable_reason(error, "spec"))
