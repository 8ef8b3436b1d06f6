"""Carries out GPURecoveryPlans. Only what a plan's stored status shows as approved is given to the engine."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from pydantic import ValidationError

from gpuyard.api.gpurecoveryplan import crd as api
from gpuyard.api.gpurecoveryplan.crd import (
    NVIDIA_RESET,
    REFLASH,
    EventState,
    RecoveryEvent,
    RecoverySpec,
    RecoveryStatus,
)
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.framework.status import write_status
from gpuyard.controller.gpurecoveryplan import events as incidents
from gpuyard.controller.gpurecoveryplan.events import (
    APPROVED,
    attempt,
    failed,
    in_state,
    is_unknown,
    unapproved,
)
from gpuyard.controller.gpurecoveryplan.metrics import RecoveryMetrics
from gpuyard.controller.maintenance import job_pod
from gpuyard.controller.maintenance.jobs import PREFLIGHT_SECONDS, JobRunner, job_name
from gpuyard.controller.maintenance.rollout import (
    DrainOptions,
    FleetSnapshot,
    MaintenanceFailed,
    NodeTask,
    Rollout,
    RolloutStrategy,
    WaitReasons,
    pci_addresses,
)
from gpuyard.controller.maintenance.unreadable import UnreadableResource, held_rollouts, unreadable_reason
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.domain.telemetry import Series
from gpuyard.kube.client import Client, timestamp
from gpuyard.kube.kinds import GPU_RECOVERY_PLAN
from gpuyard.vendors.intel.maintenance.xpu_smi import amc_check_command

_VERDICT_SECONDS = 60
_SHOWN_SECONDS = 600


@dataclass(frozen=True)
class _Plan:
    item: Json
    spec: RecoverySpec
    status: RecoveryStatus

    @property
    def name(self) -> str:
        return str(self.item["metadata"]["name"])

    def owner(self, event: RecoveryEvent) -> str:
        return f"recovery/{self.name}/{event.id}"


class GpuRecoveryPlanReconciler:
    def __init__(
        self, client: Client, observer: ClusterCache, jobs: JobRunner, blocking: Mapping[str, list[str]]
    ) -> None:
        self.polling = False
        self._client = client
        self._observer = observer
        self._jobs = jobs
        self._blocking = blocking
        self._oldest_first: list[_Plan | UnreadableResource] = []
        self._meter = RecoveryMetrics()

    @property
    def unreadable(self) -> list[UnreadableResource]:
        return [plan for plan in self._oldest_first if isinstance(plan, UnreadableResource)]

    @property
    def _plans(self) -> list[_Plan]:
        return [plan for plan in self._oldest_first if isinstance(plan, _Plan)]

    def series(self) -> Iterator[Series]:
        return self._meter.series({plan.name: plan.status for plan in self._plans})

    async def rollouts(self, view: FleetSnapshot) -> list[Rollout]:
        self._oldest_first = list(_read(self._observer.recovery.values()))
        rollouts = [self._rollout(view, plan, event) for plan in self._plans for event in plan.status.events]
        return rollouts + held_rollouts(view, self.unreadable)

    async def report(self, view: FleetSnapshot, waiting: WaitReasons) -> None:
        self.polling, older = False, list[Json]()
        for plan in self._oldest_first:
            if isinstance(plan, UnreadableResource):
                await plan.add_message(self._client, api.MAX_MESSAGES)
            elif not await self._mark_approvals(plan):
                await self._write(plan, await self._events(view, plan, waiting, older))
            older.append(plan.item["spec"])

    def _rollout(self, view: FleetSnapshot, plan: _Plan, event: RecoveryEvent) -> Rollout:
        """A reset may disturb the node's other GPUs, so all of them are emptied. A reflash evicts nobody."""
        spec, node, owner, vendor = (
            plan.spec,
            event.node_name,
            plan.owner(event),
            incidents.vendor_of(plan.spec),
        )
        reflash, revision = event.recovery_type.type == REFLASH, attempt(event)
        slots = [event.gpu_bdf] if reflash else pci_addresses(view.vendor_gpus(node, vendor))
        due = (
            event.state in APPROVED
            and event.image_verify_generation
            and not view.state(node).outcome(owner, revision)
        )
        removal = DrainOptions(
            spec.drain.timeout_seconds,
            spec.drain.enable and not reflash,
            skipped_namespaces=spec.drain.namespaces_to_skip,
        ).allowing(spec.drain, "drain")
        tasks = {node: NodeTask(slots, heals=[event.gpu_bdf])} if due else {}
        manner = RolloutStrategy(gpu_drain=removal, return_timeout=_VERDICT_SECONDS)
        return Rollout(owner, revision, vendor, manner, tasks, partial(self._recover, view, plan, event))

    async def _recover(
        self, view: FleetSnapshot, plan: _Plan, event: RecoveryEvent, node: str, _: ActiveMaintenance
    ) -> str | None:
        timeouts = plan.spec.timeouts
        seconds = timeouts.reflash_seconds if event.recovery_type.type == REFLASH else timeouts.reset_seconds
        return await self._jobs.run(
            _job(plan, event), plan.owner(event), node, job_pod.recovery(view, plan.spec, event), seconds
        )

    async def _mark_approvals(self, plan: _Plan) -> bool:
        """Gives each an ID, and marks those that were used. Returns whether there was any to mark."""
        used, stored = (
            {event.approval_id for event in plan.status.events},
            plan.item["spec"].get("approvals", []),
        )
        marked = [{"id": f"app-{secrets.token_hex(4)}"} | own for own in stored]
        marked = [
            own | {"consumed": True} if own["id"] in used and not own.get("persistent") else own
            for own in marked
        ]
        if marked != stored:
            metadata = {"resourceVersion": plan.item["metadata"]["resourceVersion"]}
            await self._client.patch(
                GPU_RECOVERY_PLAN.path(name=plan.name), {"metadata": metadata, "spec": {"approvals": marked}}
            )
        return bool(marked != stored)

    async def _events(
        self, view: FleetSnapshot, plan: _Plan, waiting: WaitReasons, older: Sequence[Json]
    ) -> list[RecoveryEvent]:
        needed = {(need.node_name, need.gpu_bdf): need for need in incidents.needed(view, plan.spec, older)}
        events, used = [], {event.approval_id for event in plan.status.events}
        for event in plan.status.events:
            need = needed.pop((event.node_name, event.gpu_bdf), None)
            if after := await self._followed(view, plan, event, need, waiting):
                events.append(after)
        return [incidents.with_approval(view, plan.spec, own, used) for own in (*events, *needed.values())][
            : api.MAX_EVENTS
        ]

    async def _followed(
        self,
        view: FleetSnapshot,
        plan: _Plan,
        event: RecoveryEvent,
        need: RecoveryEvent | None,
        waiting: WaitReasons,
    ) -> RecoveryEvent | None:
        node, owner = event.node_name, plan.owner(event)
        current, outcome = view.active(node, owner), view.state(node).outcome(owner, attempt(event))
        if event.state is EventState.SUCCEEDED:
            age = time.time() - datetime.fromisoformat(event.last_updated or timestamp(0)).timestamp()
            return need or (event if age < _SHOWN_SECONDS else None)
        if event.state in APPROVED and outcome:
            done = in_state(event, EventState.SUCCEEDED, "the GPU is healthy again")
            return failed(plan.spec, event, outcome.failure) if outcome.failure else done
        if not (current and current.step.reached(MaintenanceStep.RELEASING)):
            if (need and need.id != event.id) or not (need or is_unknown(view, event)):
                return need  # It has healed by itself, or has got worse and needs an approval of its own.
            if event.state in APPROVED and all(own.id != event.approval_id for own in plan.spec.approvals):
                return unapproved(event, EventState.WAITING_APPROVAL, "its approval was withdrawn")
        if event.state not in APPROVED:
            return event
        if not event.image_verify_generation:
            return await self._with_images_tried(view, plan, event)
        if not current:
            return in_state(event, EventState.BLOCKED, waiting.get((owner, node)))
        event = event.model_copy(update={"drain_started_at": timestamp(current.started)})
        if current.step.reached(MaintenanceStep.ACTING):
            return in_state(
                event,
                EventState.IN_PROGRESS,
                current.blocker,
                job_name=_job(plan, event),
                pods_blocking_drain=None,
                claims_blocking_reset=None,
            )
        pods_, claims = self._blocking.get(node) or None, self._claims(view, event)
        return in_state(
            event,
            EventState.DRAINING,
            current.blocker,
            pods_blocking_drain=pods_,
            claims_blocking_reset=claims,
        )

    def _claims(self, view: FleetSnapshot, event: RecoveryEvent) -> list[str] | None:
        devices = {
            d
            for s in view.gpus_by_node.get(event.node_name, ())
            if s.gpu and s.gpu.address == event.gpu_bdf
            for d in s.devices
        }
        return (
            sorted(claim.name for claim in self._observer.claims.values() if claim.gpus & devices)[:10]
            or None
        )

    async def _with_images_tried(
        self, view: FleetSnapshot, plan: _Plan, event: RecoveryEvent
    ) -> RecoveryEvent:
        if not (plan.spec.skip_image_verification or event.recovery_type.type == NVIDIA_RESET):
            name, pod = (
                job_name(f"recovery-check-{event.id}", plan.name, attempt(event)),
                _trial_pod(view, plan.spec, event),
            )
            self.polling = True
            try:
                if blocker := await self._jobs.run(
                    name, plan.owner(event), event.node_name, pod, PREFLIGHT_SECONDS, trial=True
                ):
                    return in_state(event, EventState.BLOCKED, f"trying the images: {blocker}")
            except MaintenanceFailed as failure:
                return failed(plan.spec, event, str(failure))
        return in_state(
            event, EventState.BLOCKED, None, image_verify_generation=plan.item["metadata"]["generation"]
        )

    async def _write(self, plan: _Plan, events: Sequence[RecoveryEvent]) -> None:
        before, messages = {e.id: e for e in plan.status.events}, list(plan.status.messages)
        stamped, counted = list[RecoveryEvent](), list[tuple[RecoveryEvent | None, RecoveryEvent]]()
        for event in events:
            old = before.pop(event.id, None)
            if not old or (old.state, old.retry_count) != (event.state, event.retry_count):
                event = event.model_copy(update={"last_updated": timestamp()})
                messages.append(
                    f"{timestamp()} {event.id}: {event.state}"
                    + f", {event.state_message}" * bool(event.state_message)
                )
                counted.append((old, event))
            stamped.append(event)
        messages += [f"{timestamp()} {id_}: removed" for id_ in before]
        states = {event.state for event in events} - {EventState.SUCCEEDED}
        state = (
            "error"
            if states & {EventState.FAILED, EventState.MISSING_FIRMWARE}
            else "active"
            if states
            else "idle"
        )
        dumped = [event.model_dump(mode="json", by_alias=True, exclude_none=True) for event in stamped]
        status = {"state": state, "messages": messages[-api.MAX_MESSAGES :], "events": dumped}
        if await write_status(self._client, GPU_RECOVERY_PLAN, plan.item, status):
            for old, event in counted:
                self._meter.count(plan.name, old, event)


def _read(items: Sequence[Json]) -> Iterator[_Plan | UnreadableResource]:
    for item in sorted(
        items, key=lambda item: (item["metadata"]["creationTimestamp"], item["metadata"]["name"])
    ):
        try:
            yield _Plan(
                item,
                RecoverySpec.model_validate(item["spec"]),
                RecoveryStatus.model_validate(item.get("status", {})),
            )
        except ValidationError as error:  # Only another release's CRD lets that in.
            yield UnreadableResource(
                GPU_RECOVERY_PLAN, item, f"recovery/{item['metadata']['name']}", unreadable_reason(error)
            )


def _trial_pod(view: FleetSnapshot, spec: RecoverySpec, event: RecoveryEvent) -> Json:
    if event.recovery_type.type != "amc":
        return job_pod.recovery(view, spec, event, trial=True)
    # xpu-smi does not start without the cards, so this check needs the privileges of the reset itself.
    pod = job_pod.recovery(view, spec, event)
    return pod | {"containers": [pod["containers"][0] | {"command": amc_check_command(event.gpu_bdf)}]}


def _job(plan: _Plan, event: RecoveryEvent) -> str:
    return job_name(f"recovery-{event.id}-{event.retry_count + 1}", plan.name, attempt(event))
