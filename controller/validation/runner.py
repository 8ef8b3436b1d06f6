"""Takes one validation of a node from its pods to the result, which it stores in an annotation of the Node.

The idle GPUs that are in service are tested together, in one pod. If they fail, each is tested again alone.
An out-of-service GPU is always tested alone, and its failure does not count for the node.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from gpuyard.api.maintenance import VALIDATION_ANNOTATION
from gpuyard.controller.framework.context import Context
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.validation_run import last_validation, validation_pod_name
from gpuyard.controller.validation.claims import uses_dra
from gpuyard.controller.validation.gpu_results import (
    FinishedPod,
    gpu_results,
    gpus_to_test_again,
    with_failed_card,
)
from gpuyard.controller.validation.pod_result import CONTESTED_SECONDS, pod_result
from gpuyard.controller.validation.pods import ValidationPods
from gpuyard.controller.validation.results import all_stages, driver_stages, hardware_digest
from gpuyard.controller.validation.selection import direct_obstacle, idle_gpus, is_out_of_service, obstacle
from gpuyard.controller.validation.subject import Subject
from gpuyard.domain.digest import digest
from gpuyard.domain.node_annotations import ValidationRecord, to_annotation
from gpuyard.domain.validation_stages import (
    MAX_MESSAGE,
    GpuValidation,
    StageResult,
    ValidationStage,
    overall_result,
)
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import NODE, is_terminating
from gpuyard.kube.objects import Pod

_NO_FREE_GPU = "no GPU is free"
_IN_USE = "a pod still holds it"


class ValidationRun(NamedTuple):
    node: str
    token: str
    """Identifies the run in the Node's annotation, and so in the names of its pods."""
    request: str = ""
    """The value of the requesting annotation that the run answers."""
    gpus: tuple[str, ...] = ()
    """The PCI addresses of the GPUs that are tested even while they are out of service."""
    insists: bool = False
    """Whether a pod that gets no GPU is tried again. Otherwise its stages are skipped."""

    @property
    def pod_name(self) -> str:
        """The name of the pod for the GPUs that are in service. The names of its other pods begin with it."""
        return validation_pod_name(self.node, self.token)

    def pod_name_for(self, address: str) -> str:
        return f"{self.pod_name}-{digest(address)}"


@dataclass
class _Progress:
    is_waiting: bool = False
    finished: dict[str, FinishedPod] = field(default_factory=dict)
    """The pods that have a result, by name."""
    untested: dict[str, str] = field(default_factory=dict)
    """Why a GPU has got no pod of its own, by PCI address."""


class ValidationRunner:
    def __init__(self, context: Context) -> None:
        self.pods = ValidationPods(context.client, context.installation.namespace)
        self._client = context.client
        self._cache = context.cache
        self._last_tested: dict[str, list[str]] = {}
        """The PCI addresses of the GPUs that each node's last pod had."""
        self._waiting_since: dict[str, float] = {}
        """Since when a pod has been waiting for its GPU to be free, by the name that the pod is to have."""

    async def advance(self, snapshot: FleetSnapshot, run: ValidationRun, pods: Mapping[str, Pod]) -> bool:
        """Start the run's pods or look at them. Return whether its result has now been stored."""
        progress = _Progress()
        for name, pod in pods.items():
            if name.startswith(run.pod_name):
                await self._read(snapshot, run, pod, progress)
        if run.pod_name not in pods:
            progress.is_waiting |= await self._start_group(snapshot, run)
        group = progress.finished.get(run.pod_name)
        # A device plugin does not let a pod choose its GPU.
        again = gpus_to_test_again(snapshot, group) if group and uses_dra(snapshot, run.node) else []
        for address in dict.fromkeys((*run.gpus, *again)):
            if run.pod_name_for(address) not in pods:
                await self._start_alone(snapshot, run, address, progress, has_failed=address in again)
        if progress.is_waiting:
            return False
        await self._store(snapshot, run, progress)
        return True

    async def prune(self, needed: Collection[str] = ()) -> bool:
        """Delete the pods and claims of all runs but the `needed`. Return whether there was any at all."""
        self._waiting_since = {
            name: since for name, since in self._waiting_since.items() if name.startswith(tuple(needed))
        }
        return await self.pods.prune(needed)

    async def _read(self, snapshot: FleetSnapshot, run: ValidationRun, pod: Pod, progress: _Progress) -> None:
        name = pod["metadata"]["name"]
        settings = snapshot.spec.validation
        subject = Subject.from_pod(pod, settings)
        result = pod_result(pod, subject.vendors, settings, time.time(), {}) if subject else None
        is_retried = result and result.got_no_gpu and run.insists and name == run.pod_name
        if is_terminating(pod):
            progress.is_waiting = True
        elif not subject or is_retried or _asks_for_withdrawn_gpu(snapshot, run.node, pod, subject):
            await self.pods.delete(name)
            progress.is_waiting = True
        elif result:
            progress.finished[name] = FinishedPod(subject, result, pod)
        else:
            progress.is_waiting = True

    async def _start_group(self, snapshot: FleetSnapshot, run: ValidationRun) -> bool:
        """Create the pod for the GPUs that are in service. Return False if it would have none to test."""
        if self._last_pod_has_gpus(snapshot, run.node):
            return True
        drivers = driver_stages(snapshot, run.node)
        gpus = idle_gpus(
            snapshot, run.node, [stage.vendor for stage in drivers if stage.result is StageResult.PASSED]
        )
        self._last_tested[run.node] = [gpu.address for gpu in gpus]
        if gpus:
            await self.pods.delete_claim(run.pod_name)  # An earlier try may have left one for other GPUs.
            await self.pods.create(snapshot, run.node, run.pod_name, gpus, out_of_service=False)
        return bool(gpus)

    async def _start_alone(
        self,
        snapshot: FleetSnapshot,
        run: ValidationRun,
        address: str,
        progress: _Progress,
        *,
        has_failed: bool,
    ) -> None:
        """Create a pod for one GPU, if it is out of service or `has_failed` together with others."""
        view = next(iter(snapshot.gpus_at(run.node, [address])), None)
        if not (view and view.gpu):
            progress.untested[address] = "the node has no GPU in that slot"
            return
        out_of_service = is_out_of_service(snapshot, view)
        problem = direct_obstacle(view) if out_of_service else obstacle(view)
        if problem or not (out_of_service or has_failed):
            other = "only a part of it is out of service" if view.reported_faults else "it was not free"
            progress.untested[address] = problem or other
            return
        name = run.pod_name_for(address)
        await self.pods.delete_claim(name)  # An earlier try may have left one, which occupies the GPU.
        if snapshot.is_in_use(view):
            # The GPU of a pod that has just ended looks busy for a moment.
            waited = time.time() - self._waiting_since.setdefault(name, time.time())
            progress.is_waiting |= waited < CONTESTED_SECONDS
            progress.untested[address] = _IN_USE
            return
        self._waiting_since.pop(name, None)
        try:
            await self.pods.create(snapshot, run.node, name, [view.gpu], out_of_service=out_of_service)
            progress.is_waiting = True
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            progress.untested[address] = "the cluster serves no ResourceClaims, which such a test needs"

    def _last_pod_has_gpus(self, snapshot: FleetSnapshot, node: str) -> bool:
        """The GPUs of a validation that has just ended look busy for a moment, and would be skipped."""
        if time.time() - last_validation(snapshot.nodes[node]).time >= CONTESTED_SECONDS:
            return False
        views = snapshot.gpus_at(node, self._last_tested.get(node, ()))
        return any(snapshot.is_in_use(view) and not is_out_of_service(snapshot, view) for view in views)

    async def _with_output(self, snapshot: FleetSnapshot, name: str, finished: FinishedPod) -> FinishedPod:
        """Read the pod again, with the logs of the custom stages that have passed."""
        settings = snapshot.spec.validation
        passed = {stage.name for stage in finished.result.stages if stage.result is StageResult.PASSED}
        outputs = {
            stage.name: await self.pods.output(name, stage)
            for stage in settings.stages
            if stage.name in passed
        }
        result = pod_result(finished.pod, finished.subject.vendors, settings, time.time(), outputs)
        return FinishedPod(finished.subject, result or finished.result, finished.pod)

    async def _store(self, snapshot: FleetSnapshot, run: ValidationRun, progress: _Progress) -> None:
        finished = {
            name: await self._with_output(snapshot, name, pod) for name, pod in progress.finished.items()
        }
        group = finished.pop(run.pod_name, None)
        results = gpu_results(snapshot, run.node, group, list(finished.values()))
        for address, reason in progress.untested.items():
            faults = [
                fault.id for view in snapshot.gpus_at(run.node, [address]) for fault in view.reported_faults
            ]
            skipped = GpuValidation(address, StageResult.SKIPPED, reason[:MAX_MESSAGE], faults=tuple(faults))
            results.setdefault(address, skipped)
        gpus = [with_failed_card(snapshot, run.node, results[address]) for address in sorted(results)]
        stages = _node_stages(snapshot, run.node, group, gpus)
        hardware = hardware_digest(snapshot, run.node)
        passed = {
            StageResult.PASSED: hardware,
            StageResult.SKIPPED: last_validation(snapshot.nodes[run.node]).passed,
            StageResult.FAILED: "",
        }[overall_result(stages)]
        fields = {
            "token": run.token,
            "request": run.request,
            "hardware": hardware,
            "time": time.time(),
            "stages": stages,
            "passed": passed,
            "passedGpus": [gpu.address for gpu in gpus if gpu.result is StageResult.PASSED],
            "failedGpus": [gpu.address for gpu in gpus if gpu.result is StageResult.FAILED],
            "gpus": [gpu for gpu in gpus if gpu.address in run.gpus or gpu.result is StageResult.FAILED],
        }
        annotation = to_annotation(ValidationRecord.model_validate(fields))
        patch = {"metadata": {"annotations": {VALIDATION_ANNOTATION: annotation}}}
        self._cache.record_write(NODE, await self._client.patch(NODE.path(name=run.node), patch))


def _asks_for_withdrawn_gpu(snapshot: FleetSnapshot, node: str, pod: Pod, subject: Subject) -> bool:
    """Such a pod would never be scheduled, and so would keep its other GPUs from being tested."""
    if subject.out_of_service or pod["spec"].get("nodeName"):
        return False
    views = snapshot.gpus_at(node, [gpu.address for gpu in subject.gpus])
    return any(is_out_of_service(snapshot, view) for view in views)


def _node_stages(
    snapshot: FleetSnapshot, node: str, group: FinishedPod | None, gpus: Sequence[GpuValidation]
) -> list[ValidationStage]:
    """If a vendor has no GPU in service, one that has passed out of service shows that the node works."""
    reported, reason = (group.result.stages, group.result.skip_reason) if group else ((), _NO_FREE_GPU)
    proven = {
        gpu.stages[0].vendor: gpu.stages for gpu in gpus if gpu.stages and gpu.result is StageResult.PASSED
    }
    stages: list[ValidationStage] = []
    for driver in driver_stages(snapshot, node):
        if driver.result is StageResult.SKIPPED and driver.vendor in proven:
            stages += proven[driver.vendor]
        else:
            was_tested = group and driver.vendor in group.subject.vendors
            stages += all_stages(
                snapshot.spec.validation, [driver], reported, reason if was_tested else _NO_FREE_GPU
            )
    return stages
