"""Stores what the planner decides: the circuit breaker, the GPURemediations, holds and Node conditions."""

import time
from collections.abc import Iterable, Mapping

from prometheus_client import Metric
from pydantic import ValidationError

from gpuyard.api.clusterpolicy.remediation import RemediationMode
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.gpuremediation.crd import RemediationSpec, RemediationStatus
from gpuyard.api.gpuremediation.names import (
    BREAKER_ANNOTATION,
    CONDITION,
    REPLACEMENT_CONDITION,
    RESUME_ANNOTATION,
    owning_remediation,
)
from gpuyard.controller.cache.policy import select_active_policy
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.gpuhealthrecord.reconciler import GpuHealthRecordReconciler
from gpuyard.controller.gpuremediation import attempts, breaker
from gpuyard.controller.gpuremediation.actions import JobActions
from gpuyard.controller.gpuremediation.breaker import BreakerState, parse_breaker
from gpuyard.controller.gpuremediation.holds import wanted_holds
from gpuyard.controller.gpuremediation.inputs import OWNER_PREFIX, Inputs, Remediation
from gpuyard.controller.gpuremediation.node_conditions import wanted_conditions
from gpuyard.controller.gpuremediation.planner import plan
from gpuyard.controller.gpuremediation.reporting import RemediationReporter, policy_condition
from gpuyard.controller.gpuremediation.rollouts import remediation_rollouts
from gpuyard.controller.maintenance.reconciler import DEBOUNCE, poll_interval
from gpuyard.controller.maintenance.resource_reconciler import MaintenanceResourceReconciler
from gpuyard.controller.maintenance.rollout import Rollout
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.source import Priority
from gpuyard.controller.maintenance.unreadable import UnreadableResource, held_rollouts
from gpuyard.domain.cordon import Cordon
from gpuyard.domain.node_annotations import to_annotation
from gpuyard.domain.unreadable import unreadable_reason
from gpuyard.kube.kinds import CLUSTER_POLICY, GPU_CORDON, GPU_RECOVERY_PLAN, GPU_REMEDIATION, NODE, Kind
from gpuyard.kube.objects import GenericObject

_FIELD_MANAGER = "gpuyard-remediation"


class GpuRemediationReconciler(MaintenanceResourceReconciler):
    priority = Priority.REMEDIATION

    def __init__(self, context: Context) -> None:
        super().__init__(context, "remediation", GPU_REMEDIATION)
        self._policies = self.cache.objects(CLUSTER_POLICY)
        self._cordons = self.cache.objects(GPU_CORDON)
        self._recovery_plans = self.cache.objects(GPU_RECOVERY_PLAN)
        self._records = context.get(GpuHealthRecordReconciler)
        self._actions = JobActions(self.client, self.jobs)
        self._reporter = RemediationReporter(context.events)
        self._parsed: dict[str, tuple[GenericObject, Remediation | UnreadableResource]] = {}
        self._condition: ConditionResult | None = None
        self.watch(
            self._policies, self._cordons, self._recovery_plans, self._records.records, debounce=DEBOUNCE
        )

    async def reconcile(self) -> None:
        if self._is_on() or self.resources.size:
            await self._store_plan()
        else:
            await self._set_conditions({})
        await self._update_holds()

    async def rollouts(self, snapshot: FleetSnapshot) -> list[Rollout]:
        halted = self._breaker().is_open
        rollouts = remediation_rollouts(snapshot, self._stored(), self._actions, time.time(), halted=halted)
        held = {rollout.owner: rollout for rollout in held_rollouts(snapshot, self.unreadable())}
        return [*(rollout for rollout in rollouts if rollout.owner not in held), *held.values()]

    def job_owners(self, snapshot: FleetSnapshot) -> Iterable[str]:
        return [one.owner for one in self._stored() if not one.status.state.has_ended]

    def unreadable(self) -> list[UnreadableResource]:
        return [one for one in self._parse_all() if isinstance(one, UnreadableResource)]

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        if self.failure:
            return {CONDITION: ConditionResult("False", "Failing", self.failure)}
        return {CONDITION: self._condition} if self._is_on() else {}

    def metrics(self) -> Iterable[Metric]:
        return self._reporter.metrics(self._stored(), halted=self._is_on() and self._breaker().is_open)

    async def tear_down(self, spec: PolicySpec) -> None:
        await self._set_conditions({})
        for item in self.resources.values():
            await self._delete(GPU_REMEDIATION, item)
        await self._update_holds()

    async def _store_plan(self) -> None:
        now = time.time()
        snapshot = FleetSnapshot.from_cache(self.context)
        state = self._breaker()
        if RESUME_ANNOTATION in self._policy_annotations():
            state = breaker.resumed(state, now)
        stored = {one.name: one for one in self._stored()}
        # Writing over the version that was planned from turns any change since then into a conflict.
        items = {item["metadata"]["name"]: item for item in self.resources.values()}
        unreadable = self.unreadable()
        # Nobody knows which card an unreadable object is about, so a decision could contradict it.
        if unreadable and self._is_on():
            self._condition = ConditionResult("False", "Invalid", str(unreadable[0]))
            return
        decided = plan(list(stored.values()), state, self._inputs(snapshot, now))
        await self._store_breaker(decided.breaker)
        for name, remediation in decided.remediations.items():
            if remediation != stored.get(name):
                await self._write(items.get(name), stored.get(name), remediation)
                self.loop.report_progress()
        for name, item in items.items():
            if name not in decided.remediations:
                await self._delete(GPU_REMEDIATION, item)
                if name in stored and not self._is_on():
                    self._reporter.switched_off(stored[name])

        # A write that met a conflict was not stored, so what follows goes by the cache and not by the plan.
        current = self._stored()
        await self._set_conditions(wanted_conditions(snapshot, current, halted=decided.breaker.is_open))
        self._condition = policy_condition(current, decided.breaker)
        if any(one.open_attempt and one.open_attempt.id == attempts.OUTSIDE for one in current):
            self.loop.requeue_after(poll_interval(self.context))

    def _inputs(self, snapshot: FleetSnapshot, now: float) -> Inputs:
        cordons = list(map(Cordon.from_object, self._cordons.values()))
        return Inputs(
            snapshot,
            now,
            holds={cordon.name for cordon in cordons if cordon.remediation},
            other_cordons={cordon.target: cordon.name for cordon in cordons if not cordon.remediation},
            recovery_plans=self._recovery_plans.values(),
            wait_reasons=self.maintenance.wait_reasons,
            is_blamed_on_workload=self._records.is_blamed_on_workload,
        )

    async def _store_breaker(self, state: BreakerState) -> None:
        policy = select_active_policy(self._policies.values())
        before = self._breaker()
        if not policy or (state == before and RESUME_ANNOTATION not in self._policy_annotations()):
            return
        annotations = {BREAKER_ANNOTATION: to_annotation(state), RESUME_ANNOTATION: None}
        metadata = {"resourceVersion": policy["metadata"]["resourceVersion"], "annotations": annotations}
        path = CLUSTER_POLICY.path(name=policy["metadata"]["name"])
        self.cache.record_write(CLUSTER_POLICY, await self.client.patch(path, {"metadata": metadata}))
        self._reporter.breaker_changed(policy, before, state)
        self.maintenance.trigger()

    async def _write(
        self, item: GenericObject | None, before: Remediation | None, after: Remediation
    ) -> None:
        if not item:
            spec = after.spec.model_dump(mode="json", by_alias=True, exclude_none=True)
            item = await self.client.create(
                GPU_REMEDIATION.path(), GPU_REMEDIATION.manifest(after.name, None, spec)
            )
            self.cache.record_write(GPU_REMEDIATION, item)
        status = after.status.model_dump(mode="json", by_alias=True, exclude_none=True)
        if await self.context.status.write(GPU_REMEDIATION, item, status):
            self._reporter.changed(before, after)

    async def _update_holds(self) -> None:
        wanted = wanted_holds(self._stored())
        existing = {
            item["metadata"]["name"]: item for item in self._cordons.values() if owning_remediation(item)
        }
        for name, hold in wanted.items():
            owner = self.resources.get(hold.remediation)
            if owner and name not in existing:
                manifest = GPU_CORDON.manifest(name, None, hold.spec)
                reference = {"apiVersion": GPU_REMEDIATION.api_version, "kind": GPU_REMEDIATION.name}
                reference |= {"name": hold.remediation, "uid": owner["metadata"]["uid"]}
                manifest["metadata"]["ownerReferences"] = [reference]
                self.cache.record_write(GPU_CORDON, await self.client.create(GPU_CORDON.path(), manifest))
        unreadable = {one.item["metadata"]["name"] for one in self.unreadable()}
        for name, item in existing.items():
            if name not in wanted and owning_remediation(item) not in unreadable:
                await self._delete(GPU_CORDON, item)

    async def _set_conditions(self, wanted: Mapping[str, ConditionResult]) -> None:
        for node in self.cache.nodes.values():
            stored = node.replacement_condition
            result = wanted.get(node.name)
            condition = None
            if result:
                earlier = {"status": {"conditions": [stored] if stored else []}}
                condition = result.to_condition(earlier, REPLACEMENT_CONDITION)
                del condition["observedGeneration"]  # A Node's conditions have no such field.
            if condition != stored:
                conditions = [condition] if condition else []
                await self.context.status.apply(NODE, node.name, {"conditions": conditions}, _FIELD_MANAGER)

    async def _delete(self, kind: Kind[GenericObject], item: GenericObject) -> None:
        await self.client.delete(kind.path(name=item["metadata"]["name"]), {"uid": item["metadata"]["uid"]})
        self.cache.record_deletion(kind, item)

    def _is_on(self) -> bool:
        spec = self.cache.policy.spec
        return spec is not None and spec.health.remediation.mode is not RemediationMode.OFF

    def _policy_annotations(self) -> Mapping[str, str]:
        policy = select_active_policy(self._policies.values())
        return policy["metadata"].get("annotations", {}) if policy else {}

    def _breaker(self) -> BreakerState:
        return parse_breaker(self._policy_annotations().get(BREAKER_ANNOTATION))

    def _stored(self) -> list[Remediation]:
        return [one for one in self._parse_all() if isinstance(one, Remediation)]

    def _parse_all(self) -> list[Remediation | UnreadableResource]:
        parsed = {}
        for item in self.resources.values():
            name = item["metadata"]["name"]
            earlier = self._parsed.get(name)
            parsed[name] = earlier if earlier and earlier[0] is item else (item, _parse(item))
        self._parsed = parsed
        return [one for _, one in parsed.values()]


def _parse(item: GenericObject) -> Remediation | UnreadableResource:
    name = item["metadata"]["name"]
    try:
        spec = RemediationSpec.model_validate(item["spec"])
        return Remediation(name, spec, RemediationStatus.model_validate(item.get("status", {})))
    except ValidationError as error:  # Only another release's CRD admits such an object.
        return UnreadableResource(GPU_REMEDIATION, item, f"{OWNER_PREFIX}{name}", unreadable_reason(error))
