"""Runs a node's validation pod, and stores the result in an annotation of the Node."""

import time
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from gpuyard.api.labels import MANAGED_BY, PART_LABEL
from gpuyard.api.maintenance import VALIDATE_ANNOTATION, VALIDATION_ANNOTATION
from gpuyard.controller.disruption.drainer import VALIDATION_PART
from gpuyard.controller.framework.context import Context
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.validation_run import last_validation, validation_pod_name
from gpuyard.controller.validation.pod_spec import claim_spec, idle_gpus, pod_spec, tested_vendors
from gpuyard.controller.validation.results import all_stages, driver_stages, hardware_digest
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.node_annotations import ValidationRecord, parse_termination_message, to_annotation
from gpuyard.domain.validation_stages import (
    INJECTION_STAGE,
    MAX_MESSAGE,
    StageResult,
    ValidationStage,
    overall_result,
)
from gpuyard.kube.client import label_selector
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import NODE, POD, RESOURCE_CLAIM, Kind, is_terminating
from gpuyard.kube.objects import Pod
from gpuyard.kube.pods import describe_pod_problem, terminated_state

_LABELS = MANAGED_BY | {PART_LABEL: VALIDATION_PART}
# If a pod is still unscheduled after this long, another pod has got a GPU that was free.
_CONTESTED_SECONDS = 30
_NO_FREE_GPU = "no GPU is free"


class ValidationRun(NamedTuple):
    node: str
    token: str
    """Identifies the run in the Node's annotation, and so in the name of its pod."""
    insists: bool = False
    """Whether a pod that gets no GPU is tried again. Otherwise its stages are skipped."""

    @property
    def pod_name(self) -> str:
        return validation_pod_name(self.node, self.token)


class ValidationRunner:
    def __init__(self, context: Context) -> None:
        self._client = context.client
        self._cache = context.cache
        self._namespace = context.installation.namespace
        self._last_tested: dict[str, list[str]] = {}
        """The PCI addresses of the GPUs that each node's last pod had."""

    async def advance(self, snapshot: FleetSnapshot, run: ValidationRun) -> bool:
        """Start the run or look at its pod. Return whether its result has now been stored."""
        drivers = list(driver_stages(snapshot, run.node))
        pod = await self._client.get_or_none(POD.path(self._namespace, run.pod_name))
        if pod:
            stages = await self._result_of(snapshot, run, pod, drivers)
        else:
            stages = await self._start(snapshot, run, drivers)
        if stages is not None:
            await self._store(snapshot, run, stages)
        return stages is not None

    async def prune(self, needed: Collection[str] = ()) -> bool:
        """Delete the pods and claims whose names are not `needed`. Return whether there was any at all."""
        query = {"labelSelector": label_selector(_LABELS)}
        found_any = False
        kinds: tuple[Kind[Any], ...] = (POD, RESOURCE_CLAIM)
        for kind in kinds:
            # A cluster without DRA serves no ResourceClaims.
            for item in await self._client.list_or_none(kind.path(self._namespace), query) or ():
                metadata = item["metadata"]
                found_any = True
                if metadata["name"] not in needed and "deletionTimestamp" not in metadata:
                    await self._client.delete(kind.path(self._namespace, metadata["name"]), {})
        return found_any

    async def _start(
        self, snapshot: FleetSnapshot, run: ValidationRun, drivers: Sequence[ValidationStage]
    ) -> list[ValidationStage] | None:
        """Create the pod. If there is no GPU for it to test, return the result at once."""
        if self._last_pod_has_gpus(snapshot, run.node):
            return None
        vendors = [stage.vendor for stage in drivers if stage.result is StageResult.PASSED]
        gpus = idle_gpus(snapshot, run.node, vendors)
        self._last_tested[run.node] = [gpu.address for gpu in gpus]
        if not gpus:
            return all_stages(drivers, (), _NO_FREE_GPU)
        await self._create_pod(snapshot, run, gpus)
        return None

    async def _create_pod(self, snapshot: FleetSnapshot, run: ValidationRun, gpus: Sequence[Gpu]) -> None:
        name = run.pod_name
        # An earlier try may have left a claim for other GPUs.
        await self._client.delete(RESOURCE_CLAIM.path(self._namespace, name), {})
        claim = claim_spec(snapshot, run.node, gpus)
        if claim:
            await self._client.create(
                RESOURCE_CLAIM.path(self._namespace),
                RESOURCE_CLAIM.manifest(name, self._namespace, claim, _LABELS),
            )
        pod = POD.manifest(name, self._namespace, pod_spec(snapshot, run.node, name, gpus), _LABELS)
        await self._client.create(POD.path(self._namespace), pod)

    async def _result_of(
        self, snapshot: FleetSnapshot, run: ValidationRun, pod: Pod, drivers: Sequence[ValidationStage]
    ) -> list[ValidationStage] | None:
        """Return None while the pod has no result."""
        if is_terminating(pod):
            return None
        terminated = terminated_state(pod)
        reported = parse_termination_message(terminated.get("message", "")) if terminated else []
        if reported:
            return all_stages(drivers, reported, _NO_FREE_GPU)

        phase = pod.get("status", {}).get("phase")
        problem = describe_pod_problem(pod)
        age = time.time() - datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
        is_unscheduled = conditions_by_type(pod).get("PodScheduled", {}).get("status") == "False"
        was_rejected = phase == "Failed" and not (terminated and terminated.get("startedAt"))
        if (is_unscheduled and age > _CONTESTED_SECONDS) or was_rejected:
            if not run.insists:
                return all_stages(drivers, (), f"the validation pod got no GPU: {problem}")
            await self._client.delete(POD.path(self._namespace, run.pod_name), {})
            return None

        timeout = snapshot.spec.validation.timeout_seconds
        if not terminated and age <= timeout:
            return None
        message = f"the validation pod gave no result: {problem or f'it is still {phase} after {timeout} s'}"
        failures = [
            ValidationStage(vendor, INJECTION_STAGE, StageResult.FAILED, message[:MAX_MESSAGE])
            for vendor in tested_vendors(pod)
        ]
        return all_stages(drivers, failures, "the validation pod gave no result")

    def _last_pod_has_gpus(self, snapshot: FleetSnapshot, node: str) -> bool:
        """The GPUs of a validation that has just ended look busy for a moment, and would be skipped."""
        if time.time() - last_validation(snapshot.nodes[node]).time >= _CONTESTED_SECONDS:
            return False
        return any(map(snapshot.is_in_use, snapshot.gpus_at(node, self._last_tested.get(node, ()))))

    async def _store(
        self, snapshot: FleetSnapshot, run: ValidationRun, stages: Sequence[ValidationStage]
    ) -> None:
        node = snapshot.nodes[run.node]
        hardware = hardware_digest(snapshot, run.node)
        passed = {
            StageResult.PASSED: hardware,
            StageResult.SKIPPED: last_validation(node).passed,
            StageResult.FAILED: "",
        }[overall_result(stages)]
        record = ValidationRecord(
            token=run.token,
            request=node.annotations.get(VALIDATE_ANNOTATION, ""),
            hardware=hardware,
            time=time.time(),
            stages=list(stages),
            passed=passed,
        )
        patch = {"metadata": {"annotations": {VALIDATION_ANNOTATION: to_annotation(record)}}}
        self._cache.record_write(NODE, await self._client.patch(NODE.path(name=run.node), patch))
