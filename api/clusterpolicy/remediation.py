"""A ClusterPolicy's `health.remediation` section."""

from enum import StrEnum
from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

from gpuyard.api.fields import CountOrPercent, Image, Model, resolve_count


class RemediationMode(StrEnum):
    OFF = "off"
    APPROVE = "approve"
    AUTO = "auto"


# YAML 1.1 reads a bare `off` as false, so kubectl and Helm send a boolean. A schema can admit both a string
# and a boolean only by having no type.
_Mode = Annotated[
    RemediationMode,
    BeforeValidator(lambda value: RemediationMode.OFF if value is False else value),
    WithJsonSchema(
        {"x-kubernetes-preserve-unknown-fields": True, "enum": [*map(str, RemediationMode), False]}
    ),
]


class CircuitBreaker(Model):
    max_failing_nodes: CountOrPercent = "10%"
    """If GPUs fail on more nodes than this within `windowSeconds`, no further step starts until a person runs
    `kubectl gpu remediation resume`. A percentage is of the nodes that have GPUs, rounded up. One node alone
    never opens the circuit breaker.
    """
    window_seconds: int = Field(600, ge=1, le=86400)
    """The time within which failures count together for `maxFailingNodes`."""

    def limit(self, nodes: int) -> int:
        """Return `maxFailingNodes` as a number of nodes, in a cluster with that many GPU nodes."""
        return max(resolve_count(self.max_failing_nodes, nodes), 1)


class Remediation(Model):
    mode: _Mode = RemediationMode.OFF
    """With `auto`, the controller repairs faulty GPUs by itself. With `approve`, each step waits for
    `kubectl gpu remediation approve`. With `off`, it repairs nothing; YAML reads a bare `off` as `false`,
    which means the same.
    """
    allow_reboot: bool = False
    """Let a remediation drain and reboot a node. If this is off, a GPU that needs a reboot waits for a person
    to reboot its node.
    """
    settle_seconds: int = Field(60, ge=1, le=600)
    """How long a fault has to end after a reset or a reboot, before the next step is taken."""
    xpu_smi_image: Image | None = None
    """An image that has xpu-smi, with which Intel GPUs are reset. Without it, they start at the reboot."""
    circuit_breaker: CircuitBreaker = CircuitBreaker()
    """Stops remediation when too much of the fleet fails at once."""
