"""A ClusterPolicy's status."""

from typing import Annotated

from pydantic import Field

from gpuyard.api.fields import Conditions, Model, Text

MAX_MESSAGE = 4096
MAX_ITEMS = 64

_Message = Annotated[str, Field(max_length=MAX_MESSAGE)]


class Agents(Model):
    desired: int
    """Nodes that should have an agent."""
    ready: int
    """Nodes with a ready one."""
    updated: int
    """Nodes with one that has the current settings."""


class IgnoredField(Model):
    field: Annotated[str, Field(max_length=1024)]
    """Its path."""
    reason: _Message
    """Why it does nothing."""


class PolicyStatus(Model):
    observed_generation: int = 0
    """The generation of the spec that the rest describes."""
    conditions: Conditions = Field([])
    """A list of meta/v1 Condition."""
    namespace: Text | None = None
    """The controller's, where `kubectl gpu` finds it."""
    image: Annotated[str, Field(max_length=1024)] | None = None
    """That of a validation pod."""
    agents: Agents | None = None
    """The DaemonSet's counts."""
    dra_status: Text | None = None
    """Ready and existing agents in `dra` mode, as `3/4`, or `N/A`."""
    device_plugin_status: Text | None = None
    """The same for `dp` mode."""
    kmm_status: Text | None = None
    """Nodes with and wanting `kernelModule`, as `3/4`, or `N/A` or `Removing`."""
    gpus: int | None = None
    """How many are on offer, free or not."""
    ignored_fields: list[IgnoredField] = Field([], max_length=MAX_ITEMS)
    """The fields that are set and have no effect."""
    errors: list[_Message] = Field([], max_length=MAX_ITEMS)
    """The message of each condition that needs attention."""
