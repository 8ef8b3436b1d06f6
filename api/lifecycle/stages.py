"""What a validation finds."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from gpuyard.api.errors import GpuyardError

DRIVER, INJECTION = "driver", "injection"
PEER_TO_PEER, RDMA = "peer-to-peer", "rdma"
"""Only some nodes have the hardware for these two."""
NO_NODES = "is CDI on?"
"""Ends the message of a container that lacks a vendor's device nodes."""

# All of them must fit a container's termination message.
MAX_MESSAGE = 400


class Result(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Stage:
    vendor: str
    name: str
    result: Result
    message: str

    def __str__(self) -> str:
        return f"{self.vendor} {self.name} {self.result}: {self.message}"


class Skip(GpuyardError):
    pass


class Check(Protocol):
    def __call__(self) -> str:
        """What it has shown. Raises Skip, or else GpuyardError or OSError if it fails."""


def run(vendor: str, checks: Mapping[str, Check]) -> Iterator[Stage]:
    """Each builds on those before it."""
    failed = None
    for name, check in checks.items():
        try:
            if failed:
                raise Skip(f"{failed} failed")
            result, message = Result.PASSED, check()
        except Skip as reason:
            result, message = Result.SKIPPED, str(reason)
        except (GpuyardError, OSError) as error:
            result, message = Result.FAILED, str(error)
            failed = None if name == PEER_TO_PEER else name
        yield Stage(vendor, name, result, message[:MAX_MESSAGE])


def verdict(stages: Collection[Stage]) -> Result:
    """A skip is never a pass."""
    if any(stage.result is Result.FAILED for stage in stages):
        return Result.FAILED
    needed = [stage.result for stage in stages if stage.name not in (PEER_TO_PEER, RDMA)]
    return Result.PASSED if set(needed) == {Result.PASSED} else Result.SKIPPED
