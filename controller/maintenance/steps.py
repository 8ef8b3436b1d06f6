"""What each step of a maintenance does to a node, and what it waits for."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from http import HTTPStatus

from gpuyard.api.labels import PART_LABEL, VALIDATION_PART
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.controller.disruption.budget import Cause
from gpuyard.controller.disruption.drainer import Drainer, DrainOptions
from gpuyard.controller.framework.context import Context
from gpuyard.controller.maintenance.blocked_nodes import BlockedNodeCache
from gpuyard.controller.maintenance.gpu_readiness import is_expected_to_work, unready_reason
from gpuyard.controller.maintenance.jobs import JobRunner
from gpuyard.controller.maintenance.rollout import (
    MaintenanceFailed,
    MaintenancePostponed,
    Rollout,
    RolloutStrategy,
)
from gpuyard.controller.maintenance.snapshot import FleetSnapshot, pci_addresses
from gpuyard.controller.maintenance.validation_run import (
    last_validation,
    validation_pod_name,
    validation_token,
)
from gpuyard.controller.workloads.exporters import exporter_labels
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.domain.text import join_truncated
from gpuyard.domain.validation_stages import StageResult, ValidationStage, overall_result
from gpuyard.kube.client import label_selector
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.consumers import GpuConsumer
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kube.objects import Pod
from gpuyard.kube.pods import (
    describe_pod_problem,
    namespaced_name,
    unfinished_pods_selector,
)
from gpuyard.vendors.registry import vendor_exporters

_MAX_NAMED = 10
_STUCK_SECONDS = 120


class NodeSteps:
    """The state machine's `StepRunner`. Each reconcile makes one for its snapshot."""

    def __init__(self, context: Context, snapshot: FleetSnapshot, blocked_nodes: BlockedNodeCache) -> None:
        self._client = context.client
        self._consumers = context.consumers
        self._drainer = context.get(Drainer)
        self._namespace = context.installation.namespace
        self._jobs = JobRunner(context.client, self._namespace)
        self._snapshot = snapshot
        self._blocked_nodes = blocked_nodes

    async def run_step(self, node: str, active: ActiveMaintenance, rollout: Rollout) -> str | None:
        strategy = rollout.strategy
        match active.step:
            case MaintenanceStep.WAITING_FOR_JOBS:
                return await self._wait_for_jobs(node, active, strategy)
            case MaintenanceStep.EVICTING:
                return await self._drain(node, active, strategy)
            case MaintenanceStep.DRAINING:
                return await self._drain(node, active, strategy, strategy.node_drain)
            case MaintenanceStep.RELEASING:
                return await self._wait_for_release(node, active, strategy)
            case MaintenanceStep.ACTING:
                return await rollout.action(node, active)
            case MaintenanceStep.RETURNING:
                return self._wait_for_gpus(node, active, rollout)
            case MaintenanceStep.VALIDATING:
                return await self._wait_for_validation(node, active)

    async def start_blocker(self, node: str, rollout: Rollout) -> str | None:
        addresses = rollout.tasks[node].slots
        if not addresses or MaintenanceStep.EVICTING not in rollout.strategy.steps:
            return None
        blocker = self._blocked_nodes.get(rollout, node)
        if not blocker:
            found = await self._consumers.on_node(node, self._snapshot.gpus_at(node, addresses))
            consumers = await self._to_evict(node, found.consumers, rollout.strategy)
            refusals = await self._refusals(node, consumers, rollout.strategy)
            if refusals:
                blocker = join_truncated(refusals, _MAX_NAMED, "; ")
                self._blocked_nodes.put(rollout, node, blocker)
        return blocker

    async def unfinished_job(self, node: str) -> str | None:
        return await self._jobs.unfinished_on(node)

    def expected_gpus(self, node: str, vendor: str) -> list[str]:
        return pci_addresses(filter(is_expected_to_work, self._snapshot.vendor_gpus(node, vendor)))

    def passed_validation(self, node: str, vendor: str) -> bool:
        return overall_result(self._validated_stages(node, vendor)) is StageResult.PASSED

    async def _wait_for_jobs(
        self, node: str, active: ActiveMaintenance, strategy: RolloutStrategy
    ) -> str | None:
        if not strategy.job_selector or not active.slots:
            return None
        pods = await self._list_pods(node, strategy.job_selector)
        return f"waiting for {_names(pods)}" if pods else None

    async def _drain(
        self,
        node: str,
        active: ActiveMaintenance,
        strategy: RolloutStrategy,
        node_drain: DrainOptions | None = None,
    ) -> str | None:
        """Evict the pods of the GPUs. With `node_drain`, evict the node's other pods too, by its rules."""
        if not active.slots:
            return None
        found = await self._consumers.on_node(node, self._snapshot.gpus_at(node, active.slots))
        consumers = await self._to_evict(node, found.consumers, strategy)
        if await self._refusals(node, consumers, strategy):
            raise MaintenancePostponed
        if node_drain:
            consumers = await self._with_other_pods(node, consumers, node_drain)
        options = node_drain or strategy.gpu_drain
        evictions = await self._drainer.drain(
            node, consumers, Cause.MAINTENANCE, options, timed_out=active.failed
        )
        remaining = [
            f"{consumer.name}: {blocker}" if blocker else f"{consumer.name} is terminating"
            for consumer, blocker in evictions
        ]
        # The list of all the node's pods has those too that only the agent could have named.
        return join_truncated(remaining, _MAX_NAMED, "; ") or (None if strategy.drains_node else found.doubt)

    async def _to_evict(
        self, node: str, gpu_consumers: Collection[GpuConsumer], strategy: RolloutStrategy
    ) -> Collection[GpuConsumer]:
        if not strategy.drains_node:
            return gpu_consumers
        consumers = await self._with_other_pods(node, gpu_consumers, strategy.gpu_drain)
        # A process that is asleep in the driver of a dead GPU ends only with the reboot.
        return [consumer for consumer in consumers if consumer.pod and not _is_stuck(consumer.pod)]

    async def _with_other_pods(
        self, node: str, gpu_consumers: Iterable[GpuConsumer], options: DrainOptions
    ) -> Collection[GpuConsumer]:
        consumers = {consumer.name: consumer for consumer in gpu_consumers}
        for pod in await self._list_pods(node, options.selector):
            if self._drainer.is_drained_with_node(pod, options):
                consumers.setdefault(namespaced_name(pod), GpuConsumer(namespaced_name(pod), node, pod=pod))
        return consumers.values()

    async def _refusals(
        self, node: str, consumers: Collection[GpuConsumer], strategy: RolloutStrategy
    ) -> list[str]:
        """Name the pods that no step would evict, apart from those that the work was told to wait for."""
        refused = []
        for consumer in consumers:
            refusal = self._refusal(consumer, strategy)
            if refusal:
                refused.append((consumer, refusal))
        if refused and strategy.job_selector:
            with suppress(MaintenanceFailed):  # The step WaitingForJobs reports a bad selector.
                awaited = set(map(namespaced_name, await self._list_pods(node, strategy.job_selector)))
                refused = [
                    (consumer, refusal) for consumer, refusal in refused if consumer.name not in awaited
                ]
        for consumer, refusal in refused:
            self._drainer.report_blocked(node, consumer, Cause.MAINTENANCE, refusal)
        return [f"{consumer.name}: {refusal}" for consumer, refusal in refused]

    def _refusal(self, consumer: GpuConsumer, strategy: RolloutStrategy) -> str | None:
        pod = consumer.living_pod
        if not pod or self._drainer.is_validation_pod(pod):
            return None
        if strategy.needs_idle:
            return "this work evicts no pod, and starts once the GPUs are idle"
        if strategy.gpu_drain.only_waits_for(pod):
            return None
        if strategy.node_drain and not strategy.node_drain.refusal(consumer):
            return None
        return strategy.gpu_drain.refusal(consumer)

    async def _wait_for_release(
        self, node: str, active: ActiveMaintenance, strategy: RolloutStrategy
    ) -> str | None:
        gpus = self._snapshot.vendor_gpus(node, active.vendor)
        if any(view.reason(ConditionType.DRIVER_READY) != UnavailableReason.RELEASED for view in gpus):
            return "the agent has not released the driver yet"
        # A pod may have been scheduled just before the GPUs were withdrawn.
        blocker = await self._drain(node, active, strategy)
        if blocker:
            return blocker
        exporters = await self._exporter_pods(node, active.vendor)
        if exporters:
            return f"waiting for {_names(exporters)} to end"
        # If only some GPUs were drained, the pods of the others rightly have theirs open.
        if not active.slots or len(active.slots) < len(
            self._snapshot.host_gpu_addresses(node, active.vendor)
        ):
            return None
        found = await self._consumers.on_node(
            node, self._snapshot.gpus_at(node, active.slots), openers_of=active.vendor
        )
        if found.processes:
            return f"the GPUs are still open in {join_truncated(found.processes, _MAX_NAMED)}"
        return found.doubt

    async def _exporter_pods(self, node: str, vendor: str) -> list[Pod]:
        """Return the node's pods of the vendor's exporter, which keeps all of the vendor's GPUs open."""
        exporter = vendor_exporters(self._snapshot.spec, self._snapshot.installation.kubelet_root).get(vendor)
        if not exporter:
            return []
        pods = await self._list_pods(node, label_selector(exporter_labels(exporter)))
        return [pod for pod in pods if pod["metadata"]["namespace"] == self._namespace]

    def _wait_for_gpus(self, node: str, active: ActiveMaintenance, rollout: Rollout) -> str | None:
        views = {view.gpu.address: view for view in self._snapshot.gpus(node) if view.gpu}
        for address in active.expected:
            view = views.get(address)
            if not view:
                return f"{address} has no PhysicalGPU"
            # A cordon excuses a GPU, unless the work was to heal it.
            if (
                is_condition_true(view.item, ConditionType.CORDONED)
                and address not in rollout.tasks[node].heals
            ):
                continue
            problem = unready_reason(view) or rollout.verify_gpu(view, active)
            if problem:
                return f"{address}: {problem}"
        return None

    async def _wait_for_validation(self, node: str, active: ActiveMaintenance) -> str | None:
        token = validation_token(active)
        if node in self._snapshot.nodes and last_validation(self._snapshot.nodes[node]).token == token:
            stages = self._validated_stages(node, active.vendor)
            failures = [str(stage) for stage in stages if stage.result is StageResult.FAILED]
            failures += [
                str(gpu)
                for gpu in last_validation(self._snapshot.nodes[node]).gpus
                if gpu.address in active.heals and gpu.result is StageResult.FAILED
            ]
            if failures:
                raise MaintenanceFailed("; ".join(failures))
            return None
        prefix = validation_pod_name(node, token)
        query = {"labelSelector": label_selector({PART_LABEL: VALIDATION_PART})}
        pods = await self._client.list_or_none(POD.path(self._namespace), query) or ()
        pod = next((pod for pod in pods if pod["metadata"]["name"].startswith(prefix)), None)
        if not pod:
            return "the validation has not started yet"
        name = pod["metadata"]["name"]
        problem = describe_pod_problem(pod)
        return f"the pod {name} waits: {problem}" if problem else f"the pod {name} runs"

    def _validated_stages(self, node: str, vendor: str) -> list[ValidationStage]:
        return [
            stage for stage in last_validation(self._snapshot.nodes[node]).stages if stage.vendor == vendor
        ]

    async def _list_pods(self, node: str, selector: str) -> list[Pod]:
        query = {
            "fieldSelector": unfinished_pods_selector(node),
            "labelSelector": selector,
        }
        try:
            return await self._client.list_or_none(POD.path(), query) or []
        except ApiError as error:
            if error.status == HTTPStatus.BAD_REQUEST:
                raise MaintenanceFailed(f"{selector!r} is not a label selector") from None
            raise


def _is_stuck(pod: Pod) -> bool:
    """Return whether the pod is still there well after the end of its grace period."""
    deadline = pod["metadata"].get("deletionTimestamp")
    return deadline is not None and time.time() - parse_timestamp(deadline) > _STUCK_SECONDS


def _names(pods: Iterable[Pod]) -> str:
    return join_truncated([namespaced_name(pod) for pod in pods], _MAX_NAMED)
