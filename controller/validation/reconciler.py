"""Validates the nodes that are due, and shows on each Node how its validation and maintenance stand."""

import time
from collections.abc import Iterator

from gpuyard.api import maintenance
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MAINTENANCE_CONDITION, UNVALIDATED_TAINT, VALIDATED_CONDITION
from gpuyard.controller.cache.physicalgpu import complete_gpu_list
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.controller.validation import pod_spec
from gpuyard.controller.validation.runner import ValidationRunner
from gpuyard.domain.digest import digest
from gpuyard.domain.node_annotations import ActiveMaintenance, ValidationRecord
from gpuyard.domain.telemetry import Family, Series
from gpuyard.domain.validation_stages import StageResult, overall_result
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import make_condition
from gpuyard.kube.kinds import NODE
from gpuyard.kube.node_taints import set_taint

AT_ONCE = 20
RETRY_SECONDS = 600

_MANAGER = "gpuyard-lifecycle"
_STATUSES = {StageResult.PASSED: "True", StageResult.FAILED: "False", StageResult.SKIPPED: "Unknown"}
_VALIDATED = Family("gpuyard_controller_node_validated", "gauge", "1 if the node's last validation passed.")
_STAGE = Family("gpuyard_controller_validation_stage", "gauge", "1 for the result of each stage of that.")


class ValidationReconciler:
    def __init__(self, client: Client, validator: ValidationRunner) -> None:
        self._client = client
        self._validator = validator

    async def validate(self, view: FleetSnapshot) -> bool:
        """Returns whether any is under way. Those that were asked for come first."""
        due = sorted(filter(None, (self._due(view, node) for node in view.nodes.values())))
        return (
            any([await self._validator.run(view, name, token) for _, name, token in due[:AT_ONCE]])
            or len(due) > AT_ONCE
        )

    async def show(self, view: FleetSnapshot) -> None:
        for node in view.nodes.values():
            last = self._validator.last(node)
            await self._set_conditions(node, list(_conditions(node, view.state(node.name).current, last)))
            gated = view.spec.validation.enabled and view.spec.validation.gate
            if not gated or complete_gpu_list(view.gpus_by_node.get(node.name, ())):
                await self._set_taint(node, gated and last.passed != pod_spec.hardware(view, node.name))

    async def clear(self, node: NodeView) -> None:
        await self._set_conditions(node, [])
        await self._set_taint(node, False)
        if node.annotations.keys() & (
            ours := (
                maintenance.MAINTENANCE_ANNOTATION,
                maintenance.VALIDATION_ANNOTATION,
                maintenance.VALIDATE_ANNOTATION,
            )
        ):
            await self._client.patch(
                NODE.path(name=node.name), {"metadata": {"annotations": dict.fromkeys(ours)}}
            )

    def series(self, nodes: list[NodeView]) -> Iterator[Series]:
        for node in nodes:
            if stages := self._validator.last(node).stages:
                yield _VALIDATED, {"node": node.name}, int(overall_result(stages) is StageResult.PASSED)
                for own in stages:
                    yield (
                        _STAGE,
                        {"node": node.name, "vendor": own.vendor, "stage": own.name, "result": own.result},
                        1,
                    )

    def _due(self, view: FleetSnapshot, node: NodeView) -> tuple[bool, str, str] | None:
        last, request = self._validator.last(node), node.annotations.get(maintenance.VALIDATE_ANNOTATION, "")
        asked = bool(request) and request != last.request
        if not (asked or view.spec.validation.enabled) or not node.ready or view.state(node.name).current:
            return None
        if maintenance.DRIVER_LOADING_LABEL in node.labels or not complete_gpu_list(
            view.gpus_by_node.get(node.name, ())
        ):
            return None
        hardware = pod_spec.hardware(view, node.name)
        again = last.passed != hardware and time.time() - last.time > RETRY_SECONDS
        if asked or again or hardware != last.hardware:
            return not asked, node.name, digest(hardware, request, last.time)
        return None

    async def _set_conditions(self, node: NodeView, wanted: list[Json]) -> None:
        if {own["type"]: own for own in wanted} != node.conditions:
            body = {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": node.name},
                "status": {"conditions": wanted},
            }
            await self._client.apply(f"{NODE.path(name=node.name)}/status", body, _MANAGER)

    async def _set_taint(self, node: NodeView, wanted: bool) -> None:
        if wanted != (UNVALIDATED_TAINT in node.taints):
            await set_taint(self._client, node.name, UNVALIDATED_TAINT, wanted=wanted)


def _conditions(node: NodeView, current: ActiveMaintenance | None, last: ValidationRecord) -> Iterator[Json]:
    verdicts = []
    if current:
        message = current.owner + f": {current.blocker}" * bool(current.blocker)
        verdicts.append(
            (MAINTENANCE_CONDITION, "True", "Failed" if current.failed else current.step.value, message)
        )
    if last.stages:
        result = overall_result(last.stages)
        verdicts.append(
            (VALIDATED_CONDITION, _STATUSES[result], result.title(), "\n".join(map(str, last.stages)))
        )
    item = {"status": {"conditions": list(node.conditions.values())}}
    for own in verdicts:
        yield {key: value for key, value in make_condition(item, *own).items() if key != "observedGeneration"}
