"""Reads from a validation pod's status how its stages went, and whether a GPU is to blame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.api.clusterpolicy.validation import CustomStage, Validation
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.controller.validation.pod_spec import BUILT_IN_CONTAINER, container_name
from gpuyard.domain.node_annotations import parse_termination_message
from gpuyard.domain.text import printable
from gpuyard.domain.validation_stages import (
    INJECTION_STAGE,
    MAX_MESSAGE,
    PEER_TO_PEER_STAGE,
    RDMA_STAGE,
    StageResult,
    ValidationStage,
)
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.objects import ContainerState, Pod
from gpuyard.kube.pods import describe_pod_problem

CONTESTED_SECONDS = 30
"""If a pod is still unscheduled after this long, another pod has got a GPU that was free."""

# These stages test the node's setup, or several GPUs at once.
_NODE_STAGES = (INJECTION_STAGE, PEER_TO_PEER_STAGE, RDMA_STAGE)
# A shell cannot run the command with 126 and 127, nor a runtime with 128. The others mean it was killed.
_NO_VERDICT_EXIT_CODES = (126, 127, 128, 137, 143)


@dataclass(frozen=True)
class PodResult:
    stages: Sequence[ValidationStage] = ()
    """The stages that have a result. The others were skipped."""
    skip_reason: str = ""
    blames_gpu: bool = False
    """Whether a test has run on the GPUs and failed. A test that could not run says nothing about them."""
    timed_out: bool = False
    """Whether the pod may still hold its GPUs."""
    got_no_gpu: bool = False


@dataclass
class _Reader:
    pod: Pod
    vendors: Sequence[str]
    settings: Validation
    now: float
    outputs: Mapping[str, str]
    stages: list[ValidationStage] = field(default_factory=list)

    def read(self) -> PodResult | None:
        created = parse_timestamp(self.pod["metadata"]["creationTimestamp"])
        state = self._state(BUILT_IN_CONTAINER)
        is_unscheduled = conditions_by_type(self.pod).get("PodScheduled", {}).get("status") == "False"
        was_rejected = self._has_failed and not state.get("terminated", {}).get("startedAt")
        if (is_unscheduled and self.now - created > CONTESTED_SECONDS) or was_rejected:
            reason = f"the validation pod got no GPU: {describe_pod_problem(self.pod)}"
            return PodResult(skip_reason=reason, got_no_gpu=True)
        if "terminated" not in state:
            return self._unfinished(
                INJECTION_STAGE, self.vendors, state, created, self.settings.timeout_seconds
            )
        self.stages += parse_termination_message(state["terminated"].get("message", ""))
        if not self.stages:
            problem = describe_pod_problem(self.pod) or "it ended without a report"
            return self._failed(
                INJECTION_STAGE, self.vendors, f"the validation pod gave no result: {problem}"
            )
        if state["terminated"].get("exitCode"):
            failed = {stage.name for stage in self.stages if stage.result is StageResult.FAILED}
            blames_gpu = not failed.issubset(_NODE_STAGES)
            return PodResult(self.stages, "a built-in stage did not pass", blames_gpu)
        return self._read_custom_stages(state)

    def _read_custom_stages(self, previous: ContainerState) -> PodResult | None:
        for stage in self.settings.stages:
            vendors = [vendor for vendor in self.vendors if stage.vendor in (None, vendor)]
            if not vendors:
                continue
            state = self._state(container_name(stage))
            if "terminated" not in state:
                since = parse_timestamp(previous["terminated"]["finishedAt"])
                return self._unfinished(stage.name, vendors, state, since, stage.timeout_seconds)
            code = state["terminated"].get("exitCode", 0)
            message = self._message(stage, state)
            if code:
                return self._failed(
                    stage.name, vendors, message, blames_gpu=code not in _NO_VERDICT_EXIT_CODES
                )
            self.stages += [
                ValidationStage(vendor, stage.name, StageResult.PASSED, message) for vendor in vendors
            ]
            previous = state
        return PodResult(self.stages, "the validation pod did not report it")

    def _unfinished(
        self, name: str, vendors: Sequence[str], state: ContainerState, due: float, timeout: int
    ) -> PodResult | None:
        """`due` is when the container could have started."""
        if started := state.get("running", {}).get("startedAt"):
            if self.now - parse_timestamp(started) <= timeout:
                return None
            message = f"the test is still running after {timeout} s"
            return self._failed(name, vendors, message, blames_gpu=True, timed_out=True)
        limit = self.settings.timeout_seconds
        if self.now - due <= limit and not self._has_failed:
            return None
        problem = describe_pod_problem(self.pod) or f"it has not started after {limit} s"
        return self._failed(name, vendors, f"the validation pod gave no result: {problem}", timed_out=True)

    def _failed(
        self,
        name: str,
        vendors: Sequence[str],
        message: str,
        *,
        blames_gpu: bool = False,
        timed_out: bool = False,
    ) -> PodResult:
        text = printable(message)[:MAX_MESSAGE]
        failures = [ValidationStage(vendor, name, StageResult.FAILED, text) for vendor in vendors]
        return PodResult([*self.stages, *failures], f"{name} failed", blames_gpu, timed_out)

    def _message(self, stage: CustomStage, state: ContainerState) -> str:
        ended = state["terminated"]
        output = printable(" ".join((ended.get("message") or self.outputs.get(stage.name, "")).split()))
        code = ended.get("exitCode", 0)
        if not output:
            return f"it exited with {code}"
        prefix = f"it exited with {code}: " if code else ""
        return prefix + output[len(prefix) - MAX_MESSAGE :]

    def _state(self, container: str) -> ContainerState:
        status = self.pod.get("status", {})
        for entry in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
            if entry["name"] == container:
                return entry["state"]
        return {}

    @property
    def _has_failed(self) -> bool:
        return self.pod.get("status", {}).get("phase") == "Failed"


def pod_result(
    pod: Pod, vendors: Sequence[str], settings: Validation, now: float, outputs: Mapping[str, str]
) -> PodResult | None:
    """Return None while the pod has no result. `outputs` has the end of each custom stage's log, by name."""
    return _Reader(pod, vendors, settings, now, outputs).read()
