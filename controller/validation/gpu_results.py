"""Works out from a validation's pods which GPUs have passed, and which are to blame for a failure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.validation.pod_result import PodResult
from gpuyard.controller.validation.results import all_stages
from gpuyard.controller.validation.subject import Subject, SubjectGpu, card_digest
from gpuyard.domain.validation_stages import (
    DRIVER_STAGE,
    MAX_MESSAGE,
    GpuValidation,
    StageResult,
    ValidationStage,
    overall_result,
)
from gpuyard.kube.objects import Pod


@dataclass(frozen=True)
class FinishedPod:
    subject: Subject
    result: PodResult
    pod: Pod

    def stages(self, snapshot: FleetSnapshot, vendor: str) -> list[ValidationStage]:
        # A pod is created only for GPUs that the agent can use.
        driver = ValidationStage(vendor, DRIVER_STAGE, StageResult.PASSED, "the agent can use the GPU")
        return all_stages(snapshot.spec.validation, [driver], self.result.stages, self.result.skip_reason)


def gpus_to_test_again(snapshot: FleetSnapshot, group: FinishedPod) -> list[str]:
    """Return the GPUs that have failed together. Only a test of each alone shows which is to blame."""
    if len(group.subject.gpus) == 1 or not group.result.blames_gpu or group.result.timed_out:
        return []
    return [
        gpu.address
        for gpu in group.subject.gpus
        if overall_result(group.stages(snapshot, gpu.vendor)) is not StageResult.PASSED
    ]


def gpu_results(
    snapshot: FleetSnapshot, node: str, group: FinishedPod | None, alone: Sequence[FinishedPod]
) -> dict[str, GpuValidation]:
    """Return the result of each GPU that one of the pods had, by PCI address."""
    pods = [group, *alone] if group else alone
    tested = {gpu.address: (gpu, pod) for pod in pods for gpu in pod.subject.gpus}
    results = {address: _judge(snapshot, gpu, pod) for address, (gpu, pod) in tested.items()}
    for vendor in {gpu.vendor for gpu, _ in tested.values()}:
        own = {address: pod for address, (gpu, pod) in tested.items() if gpu.vendor == vendor}
        for address, doubt in list(_doubts(vendor, group, own, results)):
            results[address] = _in_doubt(results[address], doubt)
    cards = {view.gpu.address: card_digest(view.gpu) for view in snapshot.gpus(node) if view.gpu}
    for address, (gpu, _) in tested.items():
        if cards.get(address) != gpu.card:
            results[address] = _in_doubt(results[address], "the slot no longer has the card that was tested")
    return results


def with_failed_card(snapshot: FleetSnapshot, node: str, result: GpuValidation) -> GpuValidation:
    if result.result is StageResult.FAILED:
        for view in snapshot.gpus_at(node, [result.address]):
            if view.gpu:
                return replace(result, card=view.gpu.uuid or view.gpu.serial)
    return result


def _judge(snapshot: FleetSnapshot, gpu: SubjectGpu, pod: FinishedPod) -> GpuValidation:
    stages = pod.stages(snapshot, gpu.vendor)
    result = overall_result(stages)
    if result is StageResult.PASSED:
        message = f"it passed {', '.join(stage.name for stage in stages if stage.result is result)}"
    else:
        first = next(stage for stage in stages if stage.result is result)
        message = f"{first.name}: {first.message}"[:MAX_MESSAGE]
    judged = GpuValidation(gpu.address, result, message, tuple(stages), gpu.faults)
    if result is StageResult.FAILED and not pod.result.blames_gpu:
        return _in_doubt(judged, "the test says nothing about this GPU")
    if result is StageResult.FAILED and len(pod.subject.gpus) > 1:
        return _in_doubt(judged, "it was tested only together with other GPUs")
    if not pod.subject.exact:
        return _in_doubt(judged, "the device plugin may have given the pod parts of other GPUs")
    return judged


def _doubts(
    vendor: str,
    group: FinishedPod | None,
    pods: Mapping[str, FinishedPod],
    results: Mapping[str, GpuValidation],
) -> Iterator[tuple[str, str]]:
    """Yield the GPUs of one vendor whose own results the others' put in doubt, each with the reason."""
    in_service = [address for address, pod in pods.items() if not pod.subject.out_of_service]
    failed = [address for address in pods if results[address].result is StageResult.FAILED]
    failed_stages = {_failed_stage(pod, vendor) for pod in pods.values()}
    if failed and in_service and len(pods) > 1 and len(failed_stages) == 1:
        for address in failed:
            yield address, "every tested GPU fails alike, which points to the node or the test"
    elif group and _failed_stage(group, vendor) and set(failed).isdisjoint(in_service):
        for address in in_service:
            if results[address].result is StageResult.PASSED:
                yield address, "the GPUs have failed together, and none has failed alone"


def _failed_stage(pod: FinishedPod, vendor: str) -> str | None:
    failed = (stage for stage in pod.result.stages if stage.result is StageResult.FAILED)
    return next((stage.name for stage in failed if stage.vendor == vendor), None)


def _in_doubt(judged: GpuValidation, reason: str) -> GpuValidation:
    return replace(judged, result=StageResult.SKIPPED, message=f"{reason}; {judged.message}"[:MAX_MESSAGE])
