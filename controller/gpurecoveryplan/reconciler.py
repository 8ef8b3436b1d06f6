"""Keeps each GPURecoveryPlan's events, and asks maintenance to carry out the approved ones.

Only what the stored status shows as approved becomes a rollout, so no reset runs that is not on record.
"""

import time
from collections.abc import Iterable, Sequence
from functools import partial

from prometheus_client import Metric

from gpuyard.api.gpurecoveryplan.crd import MAX_EVENTS, MAX_MESSAGES, REFLASH, EventState, RecoveryEvent
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.api.timestamps import parse_timestamp, timestamp
from gpuyard.controller.disruption.drainer import DrainOptions
from gpuyard.controller.framework.context import Context
from gpuyard.controller.gpurecoveryplan.approvals import marked_approvals, with_approval
from gpuyard.controller.gpurecoveryplan.events import (
    APPROVED_STATES,
    after_failure,
    attempt_revision,
    in_state,
    is_health_unknown,
    needed_events,
    without_approval,
)
from gpuyard.controller.gpurecoveryplan.metrics import RecoveryMetrics
from gpuyard.controller.gpurecoveryplan.plan import RecoveryPlan, parse_plan
from gpuyard.controller.gpurecoveryplan.status import plan_status
from gpuyard.controller.maintenance.jobs import PREFLIGHT_SECONDS
from gpuyard.controller.maintenance.reconciler import poll_interval
from gpuyard.controller.maintenance.resource_reconciler import MaintenanceResourceReconciler
from gpuyard.controller.maintenance.rollout import MaintenanceFailed, NodeTask, Rollout, RolloutStrategy
from gpuyard.controller.maintenance.snapshot import FleetSnapshot, pci_addresses
from gpuyard.controller.maintenance.source import Priority
from gpuyard.controller.maintenance.unreadable import UnreadableResource, held_rollouts
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.kube.kinds import GPU_RECOVERY_PLAN

_RETURN_TIMEOUT = 60
_KEEP_SUCCEEDED_SECONDS = 600
_MAX_BLOCKING = 10


class GpuRecoveryPlanReconciler(MaintenanceResourceReconciler):
    priority = Priority.RECOVERY

    def __init__(self, context: Context) -> None:
        super().__init__(context, "recovery", GPU_RECOVERY_PLAN)
        self._metrics = RecoveryMetrics()
        self._reconciled: list[RecoveryPlan | UnreadableResource] = []

    async def reconcile(self) -> None:
        self._reconciled = self._oldest_first() if self.cache.policy.spec else []
        if not self._reconciled:
            return
        snapshot = FleetSnapshot.from_cache(self.context)
        older_specs: list[Json] = []
        for plan in self._reconciled:
            if isinstance(plan, UnreadableResource):
                await plan.add_message(self.context.status, MAX_MESSAGES)
            elif not await self._mark_approvals(plan):
                await self._write_status(plan, await self._next_events(snapshot, plan, older_specs))
            older_specs.append(plan.item["spec"])

    async def rollouts(self, snapshot: FleetSnapshot) -> list[Rollout]:
        rollouts = []
        for plan in self._oldest_first():
            if isinstance(plan, UnreadableResource):
                rollouts += held_rollouts(snapshot, [plan])
            else:
                rollouts += [self._rollout(snapshot, plan, event) for event in plan.status.events]
        return rollouts

    def job_owners(self, snapshot: FleetSnapshot) -> Iterable[str]:
        for plan in self._oldest_first():
            if isinstance(plan, RecoveryPlan):
                yield from map(plan.owner, plan.status.events)

    def unreadable(self) -> list[UnreadableResource]:
        return [plan for plan in self._reconciled if isinstance(plan, UnreadableResource)]

    def metrics(self) -> Iterable[Metric]:
        return self._metrics.collect(plan for plan in self._reconciled if isinstance(plan, RecoveryPlan))

    def _oldest_first(self) -> list[RecoveryPlan | UnreadableResource]:
        items = self.resources.values()
        items.sort(key=lambda item: (item["metadata"]["creationTimestamp"], item["metadata"]["name"]))
        return [parse_plan(item) for item in items]

    async def _mark_approvals(self, plan: RecoveryPlan) -> bool:
        """Return whether the spec had to be changed. The change triggers the next reconcile."""
        approvals = marked_approvals(plan)
        if approvals == plan.item["spec"].get("approvals", []):
            return False
        patch = {
            "metadata": {"resourceVersion": plan.item["metadata"]["resourceVersion"]},
            "spec": {"approvals": approvals},
        }
        written = await self.client.patch(GPU_RECOVERY_PLAN.path(name=plan.name), patch)
        self.cache.record_write(GPU_RECOVERY_PLAN, written)
        return True

    async def _write_status(self, plan: RecoveryPlan, events: Sequence[RecoveryEvent]) -> None:
        status, transitions = plan_status(plan.status, events)
        if await self.context.status.write(GPU_RECOVERY_PLAN, plan.item, status):
            for transition in transitions:
                self._metrics.count(plan.name, transition)

    async def _next_events(
        self, snapshot: FleetSnapshot, plan: RecoveryPlan, older_specs: Sequence[Json]
    ) -> list[RecoveryEvent]:
        needed = {
            (event.node_name, event.gpu_bdf): event
            for event in needed_events(snapshot, plan.spec, older_specs)
        }
        events = []
        for stored in plan.status.events:
            event = await self._advance(
                snapshot, plan, stored, needed.pop((stored.node_name, stored.gpu_bdf), None)
            )
            if event:
                events.append(event)
        events += needed.values()
        return [
            with_approval(plan, event, snapshot.nodes.get(event.node_name)) for event in events[:MAX_EVENTS]
        ]

    async def _advance(
        self, snapshot: FleetSnapshot, plan: RecoveryPlan, event: RecoveryEvent, needed: RecoveryEvent | None
    ) -> RecoveryEvent | None:
        """Return what becomes of a stored event. `needed` is the event that its GPU would get now."""
        if event.state is EventState.SUCCEEDED:
            age = time.time() - parse_timestamp(event.last_updated)
            return needed or (event if age < _KEEP_SUCCEEDED_SECONDS else None)
        is_approved = event.state in APPROVED_STATES
        outcome = snapshot.state(event.node_name).outcome(plan.owner(event), attempt_revision(event))
        if is_approved and outcome:
            if outcome.failure:
                return after_failure(plan.spec, event, outcome.failure)
            return in_state(event, EventState.SUCCEEDED, "the GPU is healthy again")
        active = snapshot.active(event.node_name, plan.owner(event))
        # An attempt can be called off only until the driver is released.
        if not (active and active.step.reached(MaintenanceStep.RELEASING)):
            if needed and needed.id != event.id:
                return needed  # The GPU needs another type of recovery now, which needs its own approval.
            if not needed and not is_health_unknown(snapshot, event):
                return None  # The GPU has healed by itself.
            if is_approved and all(approval.id != event.approval_id for approval in plan.spec.approvals):
                return without_approval(event, EventState.WAITING_APPROVAL, "the approval was withdrawn")
        if not is_approved:
            return event
        if not event.image_verify_generation:
            return await self._run_preflight(snapshot, plan, event)
        if not active:
            reason = self.maintenance.wait_reasons.get((plan.owner(event), event.node_name))
            return in_state(event, EventState.BLOCKED, reason)
        return await self._with_progress(snapshot, plan, event, active)

    async def _run_preflight(
        self, snapshot: FleetSnapshot, plan: RecoveryPlan, event: RecoveryEvent
    ) -> RecoveryEvent:
        """Try the images on the node before it is cordoned."""
        pods = snapshot.job_pods
        fields = plan.provider.preflight_pod(pods, plan.spec, event.recovery_type.type, event.gpu_bdf)
        if fields and not plan.spec.skip_image_verification:
            try:
                blocker = await self.jobs.run(
                    plan.preflight_job(event),
                    plan.owner(event),
                    event.node_name,
                    pods.pod_spec(fields),
                    PREFLIGHT_SECONDS,
                    preflight=True,
                )
            except MaintenanceFailed as failure:
                return after_failure(plan.spec, event, str(failure))
            if blocker:
                self.loop.requeue_after(poll_interval(self.context))
                return in_state(event, EventState.BLOCKED, f"trying the images: {blocker}")
        return in_state(
            event, EventState.BLOCKED, None, image_verify_generation=plan.item["metadata"]["generation"]
        )

    async def _with_progress(
        self, snapshot: FleetSnapshot, plan: RecoveryPlan, event: RecoveryEvent, active: ActiveMaintenance
    ) -> RecoveryEvent:
        node = event.node_name
        event = event.model_copy(update={"drain_started_at": timestamp(active.started)})
        if active.step.reached(MaintenanceStep.ACTING):
            return in_state(
                event,
                EventState.IN_PROGRESS,
                active.blocker,
                job_name=plan.recovery_job(event),
                pods_blocking_drain=None,
                claims_blocking_reset=None,
            )
        found = await self.context.consumers.on_node(node, snapshot.gpus_at(node, active.slots))
        devices = {device for view in snapshot.gpus_at(node, [event.gpu_bdf]) for device in view.devices}
        claims = [claim.name for claim in self.cache.claims.values() if claim.gpus & devices]
        return in_state(
            event,
            EventState.DRAINING,
            active.blocker,
            pods_blocking_drain=sorted(consumer.name for consumer in found.consumers)[:_MAX_BLOCKING] or None,
            claims_blocking_reset=sorted(claims)[:_MAX_BLOCKING] or None,
        )

    def _rollout(self, snapshot: FleetSnapshot, plan: RecoveryPlan, event: RecoveryEvent) -> Rollout:
        node = event.node_name
        vendor = plan.provider.vendor
        revision = attempt_revision(event)
        is_reflash = event.recovery_type.type == REFLASH
        tasks = {}
        is_ready = event.state in APPROVED_STATES and event.image_verify_generation
        if is_ready and not snapshot.state(node).outcome(plan.owner(event), revision):
            # A reset may disturb the node's other GPUs, so all of them are drained.
            addresses = [event.gpu_bdf] if is_reflash else pci_addresses(snapshot.vendor_gpus(node, vendor))
            tasks[node] = NodeTask(addresses, heals=[event.gpu_bdf])
        rules = plan.spec.drain
        drain = DrainOptions(
            rules.timeout_seconds,
            evicts=rules.enable and not is_reflash,
            skipped_namespaces=rules.namespaces_to_skip,
        )
        strategy = RolloutStrategy(gpu_drain=drain.allowing(rules, "drain"), return_timeout=_RETURN_TIMEOUT)
        return Rollout(
            plan.owner(event),
            revision,
            vendor,
            strategy,
            tasks,
            partial(self._recover, snapshot, plan, event),
        )

    async def _recover(
        self,
        snapshot: FleetSnapshot,
        plan: RecoveryPlan,
        event: RecoveryEvent,
        node: str,
        _: ActiveMaintenance,
    ) -> str | None:
        type_ = event.recovery_type.type
        timeout = plan.spec.timeouts.reflash_seconds if type_ == REFLASH else plan.spec.timeouts.reset_seconds
        pods = snapshot.job_pods
        pod = pods.pod_spec(plan.provider.recovery_pod(pods, plan.spec, type_, event.gpu_bdf))
        return await self.jobs.run(plan.recovery_job(event), plan.owner(event), node, pod, timeout)
