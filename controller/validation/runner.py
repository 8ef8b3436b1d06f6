"""Runs a node's validation pod, and keeps the result on the Node."""

import time
from collections.abc import Sequence
from datetime import datetime

from gpuyard.api.labels import MANAGED_BY, PART_LABEL
from gpuyard.api.maintenance import VALIDATE_ANNOTATION, VALIDATION_ANNOTATION
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.controller.validation import pod_spec
from gpuyard.domain import node_annotations
from gpuyard.domain.digest import digest
from gpuyard.domain.node_annotations import ValidationRecord
from gpuyard.domain.validation_stages import (
    INJECTION_STAGE,
    MAX_MESSAGE,
    StageResult,
    ValidationStage,
    overall_result,
)
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import NODE, POD, RESOURCE_CLAIM, Kind, is_terminating
from gpuyard.kube.pods import describe_pod_problem, terminated_state

_LABELS = MANAGED_BY | {PART_LABEL: "validation"}
# After that, somebody else has got a GPU that was free.
_CONTESTED_SECONDS = 30


class ValidationRunner:
    def __init__(self, client: Client, namespace: str) -> None:
        self.running: set[str] = set()
        """The pods that have been needed since `prune`."""
        self._client = client
        self._namespace = namespace
        self._written: dict[str, ValidationRecord] = {}
        self._taken: dict[str, set[str]] = {}
        """The slots that each node's last pod had."""

    def last(self, node: NodeView) -> ValidationRecord:
        seen = node_annotations.parse_validation(node.annotations.get(VALIDATION_ANNOTATION))
        if (written := self._written.get(node.name)) and written != seen and time.time() - written.time < 60:
            return written  # The watch lags.
        self._written.pop(node.name, None)
        return seen

    async def run(self, view: FleetSnapshot, node: str, token: str, *, insisting: bool = False) -> str | None:
        """What it waits for; None once `last` has the result. Unless `insisting`, busy GPUs are a skip."""
        if self.last(view.nodes[node]).token == token:
            return None
        name, drivers = f"gpuyard-validate-{digest(node, token)}", list(pod_spec.driver_stages(view, node))
        self.running.add(name)
        if not (pod := await self._client.get_or_none(POD.path(self._namespace, name))):
            if self._still_holds(view, node):
                return "the last validation still has its GPUs"
            gpus = pod_spec.free(view, node, drivers)
            self._taken[node] = {slot.name for slot in view.gpus_by_node.get(node, ()) if slot.gpu in gpus}
            if not gpus:
                return await self._store(view, node, token, pod_spec.completed(drivers, (), "no GPU is free"))
            await self._remove(RESOURCE_CLAIM, name)
            if claim := pod_spec.claim(view, node, gpus):
                await self._client.create(
                    RESOURCE_CLAIM.path(self._namespace),
                    RESOURCE_CLAIM.manifest(name, self._namespace, claim, _LABELS),
                )
            body = POD.manifest(name, self._namespace, pod_spec.pod(view, node, name, gpus), _LABELS)
            pod = await self._client.create(POD.path(self._namespace), body)
        status, why = pod.get("status", {}), describe_pod_problem(pod)
        ended = terminated_state(pod)
        age = time.time() - datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
        unplaced = (
            conditions_by_type(pod).get("PodScheduled", {}).get("status") == "False"
            and age > _CONTESTED_SECONDS
        )
        if is_terminating(pod):
            return f"the pod {name} is ending"
        if ended and (found := node_annotations.parse_termination_message(ended.get("message", ""))):
            return await self._store(view, node, token, pod_spec.completed(drivers, found, "no GPU is free"))
        if unplaced or (status.get("phase") == "Failed" and not (ended and ended.get("startedAt"))):
            if not insisting:
                return await self._store(
                    view, node, token, pod_spec.completed(drivers, (), f"its pod got no GPU: {why}")
                )
            await self._remove(POD, name)
        elif ended or age > view.spec.validation.timeout_seconds:
            why = why or f"it is still {status.get('phase')} after {view.spec.validation.timeout_seconds} s"
            asked = [
                own.vendor for own in drivers if f"--expect={own.vendor}=" in str(pod["spec"]["containers"])
            ]
            failed = [
                ValidationStage(
                    vendor,
                    INJECTION_STAGE,
                    StageResult.FAILED,
                    f"its pod gave no result: {why}"[:MAX_MESSAGE],
                )
                for vendor in asked
            ]
            return await self._store(
                view, node, token, pod_spec.completed(drivers, failed, "its pod gave no result")
            )
        return f"the pod {name} {f'waits: {why}' if why else 'runs'}"

    async def prune(self) -> bool:
        """Those that are no longer needed. Returns whether there was any."""
        needed, self.running, found = self.running, set(), False
        for kind in (POD, RESOURCE_CLAIM):
            listed = await self._client.list_or_none(
                kind.path(self._namespace), {"labelSelector": label_selector(_LABELS)}
            )
            for item in listed or ():
                found = True
                if item["metadata"]["name"] not in needed and not is_terminating(item):
                    await self._remove(kind, item["metadata"]["name"])
        return found

    def _still_holds(self, view: FleetSnapshot, node: str) -> bool:
        recent = time.time() - self.last(view.nodes[node]).time < _CONTESTED_SECONDS
        return recent and not self._taken.get(node, set()).isdisjoint(view.gpus_in_use)

    async def _remove(self, kind: Kind, name: str) -> None:
        await self._client.delete(kind.path(self._namespace, name), {})

    async def _store(
        self, view: FleetSnapshot, node: str, token: str, stages: Sequence[ValidationStage]
    ) -> str | None:
        hardware, before = pod_spec.hardware(view, node), self.last(view.nodes[node])
        passed = {StageResult.PASSED: hardware, StageResult.SKIPPED: before.passed, StageResult.FAILED: ""}[
            overall_result(stages)
        ]
        request = view.nodes[node].annotations.get(VALIDATE_ANNOTATION, "")
        result = ValidationRecord(
            token=token,
            request=request,
            hardware=hardware,
            time=time.time(),
            stages=list(stages),
            passed=passed,
        )
        await self._client.patch(
            NODE.path(name=node),
            {"metadata": {"annotations": {VALIDATION_ANNOTATION: node_annotations.to_annotation(result)}}},
        )
        self._written[node] = result
        return None
