"""A ClusterPolicy's status."""

from typing import Annotated, Literal

from pydantic import Field

from gpuyard.api.policy.fields import Model, Text, checked

MAX_MESSAGE = 4096
MAX_ITEMS = 64

_Message = Annotated[str, Field(max_length=MAX_MESSAGE)]


class Condition(Model):
    type: Text
    status: Literal["True", "False", "Unknown"]
    reason: Text
    message: _Message
    observed_generation: int | None = None
    last_transition_time: str = Field(max_length=64, json_schema_extra={"format": "date-time"})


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
    conditions: list[Condition] = Field([], max_length=MAX_ITEMS, json_schema_extra=checked(keys=("type",)))
    """A list of meta/v1 Condition."""
    agents: Agents | None = None
    """The DaemonSet's counts."""
    dra_status: Text | None = None
    """Ready and existing agents in `dra` mode, as `3/4`, or `N/A`."""
    device_plugin_status: Text | None = None
    """The same for `dp` mode."""
    gpus: int | None = None
    """How many are on offer, free or not."""
    ignored_fields: list[IgnoredField] = Field([], max_length=MAX_ITEMS)
    """The fields that are set and have no effect."""
    errors: list[_Message] = Field([], max_length=MAX_ITEMS)
    """The message of each condition that needs attention."""
