"""What a validation finds."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from gpuyard.api.errors import GpuyardError

DRIVER_STAGE, INJECTION_STAGE = "driver", "injection"
PEER_TO_PEER_STAGE, RDMA_STAGE = "peer-to-peer", "rdma"
"""Only some nodes have the hardware for these two."""
MISSING_DEVICE_NODES_HINT = "is CDI on?"
"""Ends the message of a container that lacks a vendor's device nodes."""

# All of them must fit a container's termination message.
MAX_MESSAGE = 400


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


class StageSkipped(GpuyardError):
    pass


class Check(Protocol):
    def __call__(self) -> str:
        """What it has shown. Raises Skip, or else GpuyardError or OSError if it fails."""


def run_checks(vendor: str, checks: Mapping[str, Check]) -> Iterator[ValidationStage]:
    """Each builds on those before it."""
    failed = None
    for name, check in checks.items():
        try:
            if failed:
                raise StageSkipped(f"{failed} failed")
            result, message = StageResult.PASSED, check()
        except StageSkipped as reason:
            result, message = StageResult.SKIPPED, str(reason)
        except (GpuyardError, OSError) as error:
            result, message = StageResult.FAILED, str(error)
            failed = None if name == PEER_TO_PEER_STAGE else name
        yield ValidationStage(vendor, name, result, message[:MAX_MESSAGE])


def overall_result(stages: Collection[ValidationStage]) -> StageResult:
    """A skip is never a pass."""
    if any(stage.result is StageResult.FAILED for stage in stages):
        return StageResult.FAILED
    needed = [stage.result for stage in stages if stage.name not in (PEER_TO_PEER_STAGE, RDMA_STAGE)]
    return StageResult.PASSED if set(needed) == {StageResult.PASSED} else StageResult.SKIPPED
