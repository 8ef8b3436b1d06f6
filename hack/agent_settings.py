"""Generates `api/clusterpolicy/agent_settings.py` from the policy's fields that are marked `ForAgent`."""

from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from gpuyard.api.clusterpolicy.for_agent import AgentSetting, agent_settings
from gpuyard.api.clusterpolicy.spec import PolicySpec

PATH = "api/clusterpolicy/agent_settings.py"

_HEAD = '''\
# Made by `make generate`; do not edit.
"""The ClusterPolicy fields that are marked `ForAgent`, with their defaults, as a plain dataclass."""

from dataclasses import dataclass

{imports}


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
'''


def source(defaults: PolicySpec) -> str:
    """Return the module's text. `defaults` is a policy that sets only what it must."""
    enums: set[type] = set()
    fields: dict[str, str] = {}
    for setting in agent_settings(defaults):
        if setting.name in fields:
            raise ValueError(
                f"two settings are named {setting.name}; give {setting.policy_path} another name"
            )
        declaration = f"{setting.name}: {_setting_type(setting, enums)} = {_value_source(setting.value)}"
        fields[setting.name] = f'    {declaration}\n    """`{setting.policy_path}`"""\n'
    return _HEAD.format(imports=_imports(enums)) + "".join(fields.values())


def _setting_type(setting: AgentSetting, enums: set[type]) -> str:
    # A policy has whole seconds, but the agent's flags also take fractions.
    if setting.annotation is int and setting.name.endswith("_seconds"):
        return "float"
    return _type_source(setting.annotation, enums)


def _type_source(annotation: Any, enums: set[type]) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _type_source(arguments[0], enums)
    if origin in (Union, UnionType):
        return " | ".join(_type_source(argument, enums) for argument in arguments)
    if origin is list:
        return f"tuple[{_type_source(arguments[0], enums)}, ...]"
    if annotation is NoneType:
        return "None"
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        enums.add(annotation)
    elif annotation not in (bool, int, float, str):
        raise TypeError(
            f"ForAgent takes a number, a string, a bool, an enum or a list of those, not {annotation}"
        )
    return str(annotation.__name__)


def _value_source(value: object) -> str:
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, tuple):
        items = ", ".join(map(_value_source, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    return repr(value).replace("'", '"')


def _imports(enums: set[type]) -> str:
    names_by_module: dict[str, list[str]] = {}
    for enum in sorted(enums, key=lambda enum: (enum.__module__, enum.__name__)):
        names_by_module.setdefault(enum.__module__, []).append(enum.__name__)
    return "\n".join(f"from {module} import {', '.join(names)}" for module, names in names_by_module.items())
