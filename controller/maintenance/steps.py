"""What each step of a maintenance does to a node, and what it waits for."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.disruption.drainer import TERMINATING, Drainer
from gpuyard.controller.disruption.gpu_pods import Finder, GpuConsumer
from gpuyard.controller.maintenance import gpu_readiness
from gpuyard.controller.maintenance.jobs import JobRunner
from gpuyard.controller.maintenance.rollout import (
    DrainOptions,
    FleetSnapshot,
    MaintenanceFailed,
    MaintenancePostponed,
    Rollout,
    RolloutStrategy,
    pci_addresses,
)
from gpuyard.controller.maintenance.state_machine import CAUSE
from gpuyard.controller.validation.runner import ValidationRunner
from gpuyard.controller.workloads.exporters import exporter_labels
from gpuyard.domain.digest import digest
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.domain.text import join_truncated
from gpuyard.domain.validation_stages import StageResult, overall_result
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, controller_kinds, namespaced_name
from gpuyard.vendors import registry

_NAMED = 10
# The budget does not limit how many nodes are blocked, so the more there are, the less often each is asked.
_RECHECK_SECONDS, _SECONDS_A_BLOCKED_NODE = 2, 0.1


class NodeSteps:
    view: FleetSnapshot
    """Set before each pass."""

    def __init__(
        self,
        client: Client,
        finder: Finder,
        evictor: Drainer,
        jobs: JobRunner,
        validator: ValidationRunner,
        blocking: dict[str, list[str]],
    ) -> None:
        """`blocking` gets, by node, the pods that were last in the way."""
        self._blocking = blocking
        self._client = client
        self._finder = finder
        self._evictor = evictor
        self._jobs = jobs
        self._validator = validator
        self._blockers: dict[tuple[str, str], tuple[RolloutStrategy, float, str]] = {}
        """By owner and node: the manner that was tried, until when the answer holds, and the answer."""

    async def work(self, node: str, current: ActiveMaintenance, rollout: Rollout) -> str | None:
        manner = rollout.strategy
        match current.step:
            case MaintenanceStep.WAITING_FOR_JOBS:
                pods = (
                    await self._pods(node, manner.job_selector)
                    if manner.job_selector and current.slots
                    else []
                )
                return (
                    f"waiting for {join_truncated(list(map(namespaced_name, pods)), _NAMED)}"
                    if pods
                    else None
                )
            case MaintenanceStep.EVICTING:
                return await self._empty(node, current, manner)
            case MaintenanceStep.DRAINING:
                return await self._empty(node, current, manner, others=bool(manner.node_drain))
            case MaintenanceStep.RELEASING:
                return await self._released(node, current, manner)
            case MaintenanceStep.ACTING:
                return await rollout.action(node, current)
            case MaintenanceStep.RETURNING:
                return self._returned(node, current, rollout)
            case MaintenanceStep.VALIDATING:
                return await self._validated(node, current)

    async def blocker(self, node: str, rollout: Rollout) -> str | None:
        manner, key, now = rollout.strategy, (rollout.owner, node), time.monotonic()
        if not (slots := rollout.tasks[node].slots) or MaintenanceStep.EVICTING not in manner.steps:
            return None
        if (known := self._blockers.get(key)) and known[0] == manner and now < known[1]:
            return known[2]
        self._blockers = {k: entry for k, entry in self._blockers.items() if k != key and now < entry[1]}
        found = await self._finder.find(node, self._concerned(node, slots))
        if not (refusals := await self._refusals(node, found.occupants, manner)):
            return None
        pause = _RECHECK_SECONDS + len(self._blockers) * _SECONDS_A_BLOCKED_NODE
        self._blockers[key] = manner, now + pause, (text := join_truncated(refusals, _NAMED, "; "))
        return text

    async def unfinished(self, node: str) -> str | None:
        return f"waiting for the Job {name} to end" if (name := await self._jobs.running_on(node)) else None

    def sound(self, node: str, vendor: str) -> list[str]:
        return pci_addresses(
            list(filter(gpu_readiness.is_expected_to_work, self.view.vendor_gpus(node, vendor)))
        )

    def is_proven(self, node: str, vendor: str) -> bool:
        stages = self._validator.last(self.view.nodes[node]).stages
        return overall_result([stage for stage in stages if stage.vendor == vendor]) is StageResult.PASSED

    async def _pods(self, node: str, selector: str) -> list[Json]:
        query = {
            "fieldSelector": f"spec.nodeName={node},{UNFINISHED_PODS_SELECTOR}",
            "labelSelector": selector,
        }
        try:
            return await self._client.list_or_none(POD.path(), query) or []
        except ApiError as error:
            if error.status == HTTPStatus.BAD_REQUEST:
                raise MaintenanceFailed(f"{selector!r} is not a label selector") from None
            raise

    def _concerned(self, node: str, wanted: Sequence[str]) -> list[PhysicalGpuView]:
        return [
            slot for slot in self.view.gpus_by_node.get(node, ()) if slot.gpu and slot.gpu.address in wanted
        ]

    async def _refusals(
        self, node: str, occupants: Collection[GpuConsumer], manner: RolloutStrategy
    ) -> list[str]:
        """Names the pods that no step would evict, apart from those that the work was told to wait for."""
        refused = [(pod, why) for pod in occupants if (why := self._refusal(pod, manner))]
        if refused and manner.job_selector:
            with suppress(MaintenanceFailed):  # The step WaitingForJobs reports a bad selector.
                awaited = set(map(namespaced_name, await self._pods(node, manner.job_selector)))
                refused = [(pod, why) for pod, why in refused if pod.name not in awaited]
        for occupant, why in refused:
            self._evictor.report_blocked(node, occupant, CAUSE, why)
        return [f"{occupant.name}: {why}" for occupant, why in refused]

    def _refusal(self, occupant: GpuConsumer, manner: RolloutStrategy) -> str | None:
        if not (pod := occupant.living_pod) or self._is_validator(pod):
            return None
        if manner.needs_idle:
            return "this work evicts no pod, and starts once the GPUs are idle"
        if _is_waited_for(pod, manner.gpu_drain):
            return None
        if manner.node_drain and not manner.node_drain.permission.refusal(occupant):
            return None
        return manner.gpu_drain.permission.refusal(occupant)

    def _is_validator(self, pod: Json) -> bool:
        """The validator removes its own pod once a maintenance has begun."""
        metadata = pod["metadata"]
        is_ours = metadata["namespace"] == self.view.installation.namespace
        return bool(is_ours and metadata.get("labels", {}).get(PART_LABEL) == "validation")

    async def _empty(
        self, node: str, current: ActiveMaintenance, manner: RolloutStrategy, *, others: bool = False
    ) -> str | None:
        if not current.slots:
            return None
        removal = manner.node_drain if others and manner.node_drain else manner.gpu_drain
        found = await self._finder.find(node, self._concerned(node, current.slots))
        if await self._refusals(node, found.occupants, manner):
            raise MaintenancePostponed
        pods = {own.name: own for own in found.occupants}
        for pod in await self._pods(node, removal.selector) if others else ():
            if _is_drained(pod, removal) and pod["metadata"]["namespace"] != self.view.installation.namespace:
                pods.setdefault(namespaced_name(pod), GpuConsumer(namespaced_name(pod), frozenset(), pod))
        states = []
        for own in pods.values():
            if (living := own.living_pod) and (_is_waited_for(living, removal) or self._is_validator(living)):
                state = "it is waited for, and not evicted"
            elif current.failed:  # Once its time is up, nothing more is asked of a pod.
                state = removal.permission.refusal(own) or "it is still there"
            else:
                state = await self._evictor.evict(node, own, CAUSE, removal.permission)
            states.append(f"{own.name} is {state}" if state == TERMINATING else f"{own.name}: {state}")
        self._blocking[node] = sorted(pods)[:_NAMED]
        return join_truncated(states, _NAMED, "; ") or found.doubt

    async def _released(self, node: str, current: ActiveMaintenance, manner: RolloutStrategy) -> str | None:
        cards = self.view.vendor_gpus(node, current.vendor)
        reasons = {
            conditions_by_type(slot.item).get(ConditionType.DRIVER_READY, {}).get("reason") for slot in cards
        }
        if reasons - {UnavailableReason.RELEASED}:
            return "the agent has not let go of the driver yet"
        if blocker := await self._empty(node, current, manner):  # One may have slipped in.
            return blocker
        if monitors := await self._monitors(node, current.vendor):
            return f"waiting for {join_truncated(list(map(namespaced_name, monitors)), _NAMED)} to end"
        # With only some of its cards emptied, the others' pods rightly have theirs open.
        if not current.slots or len(current.slots) < sum(not s.gpu.pci.on_vfio for s in cards if s.gpu):
            return None
        found = await self._finder.find(node, self._concerned(node, current.slots), openers_of=current.vendor)
        return (
            f"the GPUs are still open in {join_truncated(found.processes, _NAMED)}"
            if found.processes
            else found.doubt
        )

    async def _monitors(self, node: str, vendor: str) -> list[Json]:
        """Returns the node's pods of the vendor's exporter, which has all of the vendor's cards open."""
        installation = self.view.installation
        daemon = registry.vendor_exporters(self.view.spec, installation.kubelet_root).get(vendor)
        pods = await self._pods(node, label_selector(exporter_labels(daemon))) if daemon else []
        return [pod for pod in pods if pod["metadata"]["namespace"] == installation.namespace]

    def _returned(self, node: str, current: ActiveMaintenance, rollout: Rollout) -> str | None:
        """A cordon excuses a card, unless the work was to heal it."""
        slots = {slot.gpu.address: slot for slot in self.view.gpus_by_node.get(node, ()) if slot.gpu}
        for address in current.expected:
            if not (slot := slots.get(address)):
                return f"{address} has no PhysicalGPU"
            excused = (
                is_condition_true(slot.item, ConditionType.CORDONED)
                and address not in rollout.tasks[node].heals
            )
            if not excused and (
                flaw := gpu_readiness.unready_reason(slot) or rollout.verify_gpu(slot, current)
            ):
                return f"{address}: {flaw}"
        return None

    async def _validated(self, node: str, current: ActiveMaintenance) -> str | None:
        if node not in self.view.nodes:
            return "the Node has not been seen yet"
        token = digest(current.owner, current.since)
        if blocker := await self._validator.run(self.view, node, token, insisting=True):
            return blocker
        stages = self._validator.last(self.view.nodes[node]).stages
        if failed := [
            str(own) for own in stages if own.vendor == current.vendor and own.result is StageResult.FAILED
        ]:
            raise MaintenanceFailed("; ".join(failed))
        return None


def _is_drained(pod: Json, removal: DrainOptions) -> bool:
    skipped = pod["metadata"].get("labels", {}).get(removal.skip_label) == "true"
    return not skipped and {"DaemonSet", "Node"}.isdisjoint(controller_kinds(pod))


def _is_waited_for(pod: Json, removal: DrainOptions) -> bool:
    return not removal.evicts or pod["metadata"]["namespace"] in removal.skipped_namespaces
