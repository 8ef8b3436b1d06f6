"""Validates the nodes that are due, and shows on each Node how its validation and maintenance stand."""

import time
from collections.abc import Iterator

from gpuyard.api.lifecycle import names
from gpuyard.api.lifecycle.names import MAINTENANCE_CONDITION, UNVALIDATED_TAINT, VALIDATED_CONDITION, digest
from gpuyard.api.lifecycle.record import Current, Validation
from gpuyard.api.lifecycle.stages import Result, verdict
from gpuyard.api.telemetry import Family, Series
from gpuyard.controller.inventory.slots import whole
from gpuyard.controller.lifecycle import trials
from gpuyard.controller.lifecycle.validator import Validator
from gpuyard.controller.lifecycle.work import View
from gpuyard.controller.summaries import Node
from gpuyard.kube.client import Client, Json
from gpuyard.kube.conditions import condition
from gpuyard.kube.kinds import NODE
from gpuyard.kube.taints import set_taint

AT_ONCE = 20
RETRY_SECONDS = 600

_MANAGER = "gpuyard-lifecycle"
_STATUSES = {Result.PASSED: "True", Result.FAILED: "False", Result.SKIPPED: "Unknown"}
_VALIDATED = Family("gpuyard_controller_node_validated", "gauge", "1 if the node's last validation passed.")
_STAGE = Family("gpuyard_controller_validation_stage", "gauge", "1 for the result of each stage of that.")


class Inspection:
    def __init__(self, client: Client, validator: Validator) -> None:
        self._client = client
        self._validator = validator

    async def validate(self, view: View) -> bool:
        """Returns whether any is under way. Those that were asked for come first."""
        due = sorted(filter(None, (self._due(view, node) for node in view.nodes.values())))
        return (
            any([await self._validator.run(view, name, token) for _, name, token in due[:AT_ONCE]])
            or len(due) > AT_ONCE
        )

    async def show(self, view: View) -> None:
        for node in view.nodes.values():
            last = self._validator.last(node)
            await self._set_conditions(node, list(_conditions(node, view.record(node.name).current, last)))
            gated = view.spec.validation.enabled and view.spec.validation.gate
            if not gated or whole(view.slots.get(node.name, ())):
                await self._set_taint(node, gated and last.passed != trials.hardware(view, node.name))

    async def clear(self, node: Node) -> None:
        await self._set_conditions(node, [])
        await self._set_taint(node, False)
        if node.notes.keys() & (
            ours := (names.RECORD_ANNOTATION, names.VALIDATION_ANNOTATION, names.VALIDATE_ANNOTATION)
        ):
            await self._client.patch(
                NODE.path(name=node.name), {"metadata": {"annotations": dict.fromkeys(ours)}}
            )

    def series(self, nodes: list[Node]) -> Iterator[Series]:
        for node in nodes:
            if stages := self._validator.last(node).stages:
                yield _VALIDATED, {"node": node.name}, int(verdict(stages) is Result.PASSED)
                for own in stages:
                    yield (
                        _STAGE,
                        {"node": node.name, "vendor": own.vendor, "stage": own.name, "result": own.result},
                        1,
                    )

    def _due(self, view: View, node: Node) -> tuple[bool, str, str] | None:
        last, request = self._validator.last(node), node.notes.get(names.VALIDATE_ANNOTATION, "")
        asked = bool(request) and request != last.request
        if not (asked or view.spec.validation.enabled) or not node.ready or view.record(node.name).current:
            return None
        if names.LOADING_LABEL in node.labels or not whole(view.slots.get(node.name, ())):
            return None
        hardware = trials.hardware(view, node.name)
        again = last.passed != hardware and time.time() - last.time > RETRY_SECONDS
        if asked or again or hardware != last.hardware:
            return not asked, node.name, digest(hardware, request, last.time)
        return None

    async def _set_conditions(self, node: Node, wanted: list[Json]) -> None:
        if {own["type"]: own for own in wanted} != node.conditions:
            body = {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": node.name},
                "status": {"conditions": wanted},
            }
            await self._client.apply(f"{NODE.path(name=node.name)}/status", body, _MANAGER)

    async def _set_taint(self, node: Node, wanted: bool) -> None:
        if wanted != (UNVALIDATED_TAINT in node.taints):
            await set_taint(self._client, node.name, UNVALIDATED_TAINT, wanted=wanted)


def _conditions(node: Node, current: Current | None, last: Validation) -> Iterator[Json]:
    verdicts = []
    if current:
        message = current.owner + f": {current.blocker}" * bool(current.blocker)
        verdicts.append(
            (MAINTENANCE_CONDITION, "True", "Failed" if current.failed else current.step.value, message)
        )
    if last.stages:
        result = verdict(last.stages)
        verdicts.append(
            (VALIDATED_CONDITION, _STATUSES[result], result.title(), "\n".join(map(str, last.stages)))
        )
    item = {"status": {"conditions": list(node.conditions.values())}}
    for own in verdicts:
        yield {key: value for key, value in condition(item, *own).items() if key != "observedGeneration"}
