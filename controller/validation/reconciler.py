"""Validates the nodes that are due, and shows on each Node how its validation and its maintenance stand."""

import time
from collections.abc import Iterable, Mapping

from prometheus_client import Metric

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.maintenance import (
    DRIVER_LOADING_LABEL,
    MAINTENANCE_ANNOTATION,
    MAINTENANCE_CONDITION,
    UNVALIDATED_TAINT,
    VALIDATE_ANNOTATION,
    VALIDATED_CONDITION,
    VALIDATION_ANNOTATION,
    MaintenanceStep,
    agent_maintenance_mode,
)
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.maintenance.reconciler import DEBOUNCE, failure_condition, poll_interval
from gpuyard.controller.maintenance.snapshot import FleetSnapshot, pci_addresses
from gpuyard.controller.maintenance.validation_run import last_validation, validation_token
from gpuyard.controller.validation.results import hardware_digest
from gpuyard.controller.validation.runner import ValidationRun, ValidationRunner
from gpuyard.controller.validation.selection import direct_obstacle, gpus_with_followed_faults
from gpuyard.domain.digest import digest
from gpuyard.domain.metric_families import LabelledValue, gauge
from gpuyard.domain.node_annotations import ActiveMaintenance, ValidationRecord
from gpuyard.domain.validation_request import requested_gpus
from gpuyard.domain.validation_stages import StageResult, overall_result
from gpuyard.kube.kinds import NODE
from gpuyard.kube.node_taints import set_taint
from gpuyard.kube.objects import Node

_MAX_PARALLEL = 20
_RETRY_SECONDS = 600
_FIELD_MANAGER = "gpuyard-lifecycle"
_ANNOTATIONS = (MAINTENANCE_ANNOTATION, VALIDATION_ANNOTATION, VALIDATE_ANNOTATION)


class ValidationReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "validation", resync_seconds=30, longest_wait=context.client.timeout * 12)
        self._runner = ValidationRunner(context)
        self._may_have_pods = True
        cache = self.cache
        self.watch(cache.policy, cache.nodes, cache.physical_gpus, cache.claims, debounce=DEBOUNCE)

    async def run(self) -> None:
        self._may_have_pods = True  # An earlier leader may have left some.
        await super().run()

    async def reconcile(self) -> None:
        spec = self.cache.policy.spec
        runs: list[ValidationRun] = []
        running = set()
        if spec and (spec.validation.enabled or any(map(_has_anything_to_show, self.cache.nodes.values()))):
            snapshot = FleetSnapshot.from_cache(self.context)
            runs = _runs_for_maintenance(snapshot) + _runs_that_are_due(snapshot)[:_MAX_PARALLEL]
            self._may_have_pods |= bool(runs)
            pods = await self._runner.pods.by_name() if runs else {}
            for run in runs:
                if not await self._runner.advance(snapshot, run, pods):
                    running.add(run.pod_name)
            for node in snapshot.nodes.values():
                # The cache has the results that were stored just now, which the snapshot lacks.
                await self._show_on_node(snapshot, self.cache.nodes.get(node.name) or node)
        if self._may_have_pods:
            self._may_have_pods = await self._runner.prune(running)
        if runs or self._may_have_pods:
            self.loop.requeue_after(poll_interval(self.context))

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        return failure_condition(self)

    def metrics(self) -> Iterable[Metric]:
        validated: list[LabelledValue] = []
        results: list[LabelledValue] = []
        for node in self.cache.nodes.values():
            stages = last_validation(node).stages
            if stages:
                validated.append(({"node": node.name}, int(overall_result(stages) is StageResult.PASSED)))
            for stage in stages:
                labels = {
                    "node": node.name,
                    "vendor": stage.vendor,
                    "stage": stage.name,
                    "result": stage.result.value,
                }
                results.append((labels, 1))
        yield gauge("gpuyard_controller_node_validated", "1 if the node's last validation passed.", validated)
        yield gauge(
            "gpuyard_controller_validation_stage",
            "1 for the result of each stage of a node's last validation.",
            results,
        )

    async def tear_down(self, spec: PolicySpec) -> None:
        await self._runner.prune()
        for node in self.cache.nodes.values():
            await self._set_conditions(node, {})
            await self._set_taint(node, wanted=False)
            if any(key in node.annotations for key in _ANNOTATIONS):
                patch = {"metadata": {"annotations": dict.fromkeys(_ANNOTATIONS)}}
                self.cache.record_write(NODE, await self.client.patch(NODE.path(name=node.name), patch))

    async def _show_on_node(self, snapshot: FleetSnapshot, node: NodeView) -> None:
        last = last_validation(node)
        await self._set_conditions(node, _node_conditions(snapshot.state(node.name).current, last))
        settings = snapshot.spec.validation
        if not (settings.enabled and settings.gate):
            await self._set_taint(node, wanted=False)
        elif snapshot.has_complete_inventory(node.name):
            await self._set_taint(node, wanted=last.passed != hardware_digest(snapshot, node.name))

    async def _set_conditions(self, node: NodeView, results: Mapping[str, ConditionResult]) -> None:
        stored: Node = {"status": {"conditions": list(node.conditions.values())}}
        conditions = {name: result.to_condition(stored, name) for name, result in results.items()}
        for condition in conditions.values():
            del condition["observedGeneration"]  # A Node's conditions have no such field.
        if conditions != node.conditions:
            await self.context.status.apply(
                NODE, node.name, {"conditions": list(conditions.values())}, _FIELD_MANAGER
            )

    async def _set_taint(self, node: NodeView, *, wanted: bool) -> None:
        if wanted != (UNVALIDATED_TAINT in node.taints):
            await set_taint(self.client, node.name, UNVALIDATED_TAINT, wanted=wanted)


def _has_anything_to_show(node: NodeView) -> bool:
    return bool(node.annotations or node.conditions) or UNVALIDATED_TAINT in node.taints


def _runs_for_maintenance(snapshot: FleetSnapshot) -> list[ValidationRun]:
    runs = []
    for name, state in snapshot.states.items():
        if state.current and state.current.step is MaintenanceStep.VALIDATING:
            token = validation_token(state.current)
            if last_validation(snapshot.nodes[name]).token != token:
                runs.append(_maintenance_run(snapshot.nodes[name], state.current, token))
    return runs


def _maintenance_run(node: NodeView, active: ActiveMaintenance, token: str) -> ValidationRun:
    """The run also answers a request that waits, unless that names GPUs of its own."""
    request = node.annotations.get(VALIDATE_ANNOTATION, "")
    if requested_gpus(request):
        request = last_validation(node).request
    is_withheld = agent_maintenance_mode(node.labels, active.vendor)
    gpus = active.expected if is_withheld else active.heals
    return ValidationRun(node.name, token, request, tuple(gpus), insists=True)


def _runs_that_are_due(snapshot: FleetSnapshot) -> list[ValidationRun]:
    """Return the runs for the nodes that are not in maintenance. Those that were requested come first."""
    if snapshot.policy_terminating:
        return []
    requested: list[ValidationRun] = []
    automatic: list[ValidationRun] = []
    for name, node in sorted(snapshot.nodes.items()):
        last = last_validation(node)
        request = node.annotations.get(VALIDATE_ANNOTATION, "")
        is_requested = bool(request) and request != last.request
        if not (is_requested or snapshot.spec.validation.enabled) or not _can_be_validated(snapshot, node):
            continue
        hardware = hardware_digest(snapshot, name)
        is_retry_due = last.passed != hardware and time.time() - last.time > _RETRY_SECONDS
        followed = gpus_with_followed_faults(snapshot, name)
        has_untested = any(_awaits_test(view, last) for view in followed)
        if is_requested or is_retry_due or has_untested or hardware != last.hardware:
            gpus = (*(requested_gpus(request) if is_requested else ()), *pci_addresses(followed))
            run = ValidationRun(name, digest(hardware, request, last.time), request, gpus)
            (requested if is_requested else automatic).append(run)
    return requested + automatic


def _awaits_test(view: PhysicalGpuView, last: ValidationRecord) -> bool:
    """A card that has failed is not tried again by the clock, or a flaky one would pass in the end."""
    if not view.gpu or direct_obstacle(view):
        return False
    result = next((gpu for gpu in last.gpus if gpu.address == view.gpu.address), None)
    if not result or any(fault.id not in result.faults for fault in view.reported_faults):
        return True
    return result.result is StageResult.SKIPPED and time.time() - last.time > _RETRY_SECONDS


def _can_be_validated(snapshot: FleetSnapshot, node: NodeView) -> bool:
    if not node.ready or snapshot.state(node.name).current or DRIVER_LOADING_LABEL in node.labels:
        return False
    return snapshot.has_complete_inventory(node.name)


def _node_conditions(active: ActiveMaintenance | None, last: ValidationRecord) -> dict[str, ConditionResult]:
    conditions = {}
    if active:
        message = f"{active.owner}: {active.blocker}" if active.blocker else active.owner
        conditions[MAINTENANCE_CONDITION] = ConditionResult(
            "True", "Failed" if active.failed else active.step.value, message
        )
    if last.stages:
        message = "\n".join(map(str, (*last.stages, *last.gpus)))
        conditions[VALIDATED_CONDITION] = {
            StageResult.PASSED: ConditionResult("True", "Passed", message),
            StageResult.FAILED: ConditionResult("False", "Failed", message),
            StageResult.SKIPPED: ConditionResult("Unknown", "Skipped", message),
        }[overall_result(last.stages)]
    return conditions
