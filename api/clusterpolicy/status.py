"""The models of a ClusterPolicy's status."""

from typing import Annotated

from pydantic import Field

from gpuyard.api.fields import Conditions, Model, Text

MAX_MESSAGE = 4096
MAX_ITEMS = 64

_Message = Annotated[str, Field(max_length=MAX_MESSAGE)]


class Agents(Model):
    desired: int
    """The number of nodes that should run an agent."""
    ready: int
    """The number of nodes whose agent is ready."""
    updated: int
    """The number of nodes whose agent has the current settings."""


class IgnoredField(Model):
    field: Annotated[str, Field(max_length=1024)]
    """The path of the field, such as `spec.dp.plugin`."""
    reason: _Message
    """Why the field has no effect."""


class PolicyStatus(Model):
    """What the controller has done for this policy, and what needs attention."""

    observed_generation: int = 0
    """The `metadata.generation` that this status describes."""
    conditions: Conditions = Field([])
    """A list of meta/v1 Conditions. `Ready` says whether pods can get GPUs, and each other condition reports
    on one feature.
    """
    namespace: Text | None = None
    """The namespace of the controller, from which `kubectl gpu` learns where to find it."""
    image: Annotated[str, Field(max_length=1024)] | None = None
    """The image that validation pods run."""
    agents: Agents | None = None
    """The pod counts of the agent's DaemonSet."""
    dra_status: Text | None = None
    """The number of ready agents and of all agents on nodes in `dra` mode, such as `3/4`. It is `N/A` if that
    mode is not in use.
    """
    device_plugin_status: Text | None = None
    """The number of ready agents and of all agents on nodes in `dp` mode, such as `3/4`. It is `N/A` if that
    mode is not in use.
    """
    kmm_status: Text | None = None
    """The number of nodes that have loaded `spec.kernelModule` and of those that should, such as `3/4`. It
    can also be `N/A` or `Removing`.
    """
    gpus: int | None = None
    """The number of GPUs that the nodes advertise, whether they are free or in use."""
    ignored_fields: list[IgnoredField] = Field([], max_length=MAX_ITEMS)
    """The fields of the spec that are set but have no effect."""
    errors: list[_Message] = Field([], max_length=MAX_ITEMS)
    """The message of each condition that needs attention."""
