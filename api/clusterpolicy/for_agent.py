"""Marks the ClusterPolicy fields that the agent uses, and collects them.

`make generate` turns the marked fields into the dataclass in `agent_settings.py`, and the controller passes
their values to the agent. A field is therefore declared once, with one default, and the agent does not
import the policy's models, which would make it start more than a tenth slower.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuyard.api.fields import Model


@dataclass(frozen=True)
class ForAgent:
    """Put this in a field's `Annotated` type. A change to that field then rolls the agent's pods."""

    name: str | None = None
    """The setting's name in AgentConfig, if the field's own name is unclear outside its section."""


class AgentSetting(NamedTuple):
    name: str
    policy_path: str
    """The field's path in a ClusterPolicy, such as `spec.health.waitForFabric`."""
    annotation: Any
    value: Any


def agent_settings(section: Model, path: str = "spec") -> Iterator[AgentSetting]:
    """Yield the marked fields of a policy's spec, and those of the sections in it."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        policy_path = f"{path}.{field.alias or name}"
        if isinstance(value, Model):
            yield from agent_settings(value, policy_path)
        for mark in field.metadata:
            if isinstance(mark, ForAgent):
                # Lists are sorted, so that reordering one rolls no pod.
                setting = tuple(sorted(value)) if isinstance(value, list) else value
                yield AgentSetting(mark.name or name, policy_path, field.annotation, setting)
