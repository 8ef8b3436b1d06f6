"""A ClusterPolicy's `validation` section."""

from typing import Annotated

from pydantic import Field

from gpuyard.api.fields import Image, LabelKey, Model, cel_rule, image_pattern, schema_extensions
from gpuyard.api.vendors import Vendor

BUILT_IN_STAGES = ("driver", "injection", "cuda", "peer-to-peer", "rdma", "device-query")

# A pod's containers share 12 KiB for their termination messages, and the built-in stages need a fifth of it.
_MAX_STAGES = 4
_WAITING_SECONDS = 300

_Argument = Annotated[str, Field(max_length=4096)]


class StageVariable(Model):
    name: str = Field(max_length=253, pattern="^[A-Za-z_][A-Za-z0-9_.-]*$")
    """The name of the environment variable."""
    value: _Argument = ""
    """The value of the environment variable."""


class CustomStage(Model):
    name: str = Field(
        max_length=40,
        pattern="^[a-z0-9]([a-z0-9-]*[a-z0-9])?$",
        json_schema_extra=schema_extensions(
            cel_rule(f"!(self in {list(BUILT_IN_STAGES)})", "must not be the name of a built-in stage")
        ),
    )
    """The stage's name in the Node's condition and in the metrics."""
    image: str = Field(max_length=512, pattern=f"^({image_pattern()})$")
    """The image that has the test. It runs as the user 65532, with no privilege and no API token."""
    command: list[_Argument] = Field([], max_length=32)
    """The command to run, in place of the image's entrypoint."""
    args: list[_Argument] = Field([], max_length=64)
    """The command's arguments."""
    env: list[StageVariable] = Field([], max_length=32, json_schema_extra=schema_extensions(keys=("name",)))
    """The command's environment variables."""
    timeout_seconds: int = Field(300, ge=1, le=3600)
    """How long the command may run before the stage fails."""
    vendor: Vendor | None = None
    """The vendor whose GPUs the stage tests. By default, it gets the GPUs of every vendor."""


class Validation(Model):
    enabled: bool = False
    """Validate a node when it is new, has rebooted, or has another driver or GPU. A node is always validated
    after maintenance and on request, even if this is off.
    """
    gate: bool = False
    """Taint a node with `gpuyard.dev/unvalidated` until it has passed validation. This needs `enabled`."""
    image: Image | None = None
    """The image of the validation pod, in place of the agent's. Its entrypoint must be gpuyard."""
    rdma_resource: LabelKey | None = None
    """The extended resource through which the validation pod gets the node's RDMA devices."""
    timeout_seconds: int = Field(300, ge=1, le=3600)
    """How long each container of a validation pod may take to start, and the built-in stages to run."""
    stages: list[CustomStage] = Field(
        [], max_length=_MAX_STAGES, json_schema_extra=schema_extensions(keys=("name",))
    )
    """Your own tests, which run in this order after the built-in stages. Each passes if it exits with 0."""

    @property
    def longest_seconds(self) -> int:
        """How long a validation can take, if its GPUs are tested together and then each alone."""
        starting = self.timeout_seconds * (1 + len(self.stages))
        running = self.timeout_seconds + sum(stage.timeout_seconds for stage in self.stages)
        return 2 * (starting + running) + _WAITING_SECONDS
