"""The stages of a validation, how they are run, and what they add up to."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from gpuyard.api.errors import GpuyardError

DRIVER_STAGE = "driver"
INJECTION_STAGE = "injection"
PEER_TO_PEER_STAGE = "peer-to-peer"
RDMA_STAGE = "rdma"

# The messages of all stages together must fit a container's termination message.
MAX_MESSAGE = 400

# Only some nodes have the hardware for these, so a node passes although they are skipped.
_OPTIONAL_STAGES = (PEER_TO_PEER_STAGE, RDMA_STAGE)


class StageResult(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class ValidationStage:
    vendor: str
    name: str
    result: StageResult
    message: str

    def __str__(self) -> str:
        return f"{self.vendor} {self.name} {self.result}: {self.message}"


@dataclass(frozen=True)
class GpuValidation:
    """What a validation has shown about one GPU."""

    address: str
    result: StageResult
    """It is `failed` only if the GPU itself is to blame, and `skipped` if the test could not tell."""
    message: str
    stages: tuple[ValidationStage, ...] = ()
    """The stages of the last pod that had the GPU."""
    faults: tuple[str, ...] = ()
    """The IDs of the faults that the GPU had when its test began."""
    card: str | None = None
    """The UUID, or else the serial, of a GPU that has failed. Its slot may get another card later."""

    def __str__(self) -> str:
        return f"{self.address} {self.result}: {self.message}"


class StageSkipped(GpuyardError):
    """Raised by a check that cannot run here. The message says why."""


class MissingDeviceNodes(GpuyardError):
    """Raised by a check that finds too few of its vendor's device nodes in the container."""

    def __init__(self, finding: str) -> None:
        super().__init__(f"{finding}; is CDI on?")


class Check(Protocol):
    def __call__(self) -> str:
        """Return what the check has shown. Raise StageSkipped, or GpuyardError or OSError for a failure."""


def run_checks(
    vendor: str, checks: Mapping[str, Check], *, if_present: bool = False
) -> Iterator[ValidationStage]:
    """Run the checks in order. Each builds on the earlier ones, so a failure skips the rest.

    With `if_present`, a container that lacks the vendor's device nodes yields no stage.
    """
    failed_stage = None
    for name, check in checks.items():
        if failed_stage:
            yield ValidationStage(vendor, name, StageResult.SKIPPED, f"{failed_stage} failed")
            continue
        try:
            message = check()
            result = StageResult.PASSED
        except StageSkipped as reason:
            message = str(reason)
            result = StageResult.SKIPPED
        except (GpuyardError, OSError) as error:
            if if_present and isinstance(error, MissingDeviceNodes):
                return
            message = str(error)
            result = StageResult.FAILED
            # No later check needs the GPUs to reach each other.
            failed_stage = None if name == PEER_TO_PEER_STAGE else name
        yield ValidationStage(vendor, name, result, message[:MAX_MESSAGE])


def overall_result(stages: Collection[ValidationStage]) -> StageResult:
    """A validation passes only if no stage has failed and no required stage was skipped."""
    if any(stage.result is StageResult.FAILED for stage in stages):
        return StageResult.FAILED
    required = {stage.result for stage in stages if stage.name not in _OPTIONAL_STAGES}
    return StageResult.PASSED if required == {StageResult.PASSED} else StageResult.SKIPPED
