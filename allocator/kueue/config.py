"""Reads what Kueue's own configuration file says about DeviceClasses."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.fields import LabelKey, Model
from gpuyard.domain.documents import load_yaml
from gpuyard.kube.objects import ConfigMap
from gpuyard.kube.versions import parse_version

EXTENDED_RESOURCE_GATES = ("KueueDRAIntegrationExtendedResource", "DRAExtendedResources")
MAPS_EXTENDED_RESOURCES_FROM = (0, 19)
"""The first release of Kueue in which that feature gate is on by default."""

_KEY = "controller_manager_config.yaml"
_MAX_MAPPINGS = 1024
_RELEASE_LABEL = "app.kubernetes.io/version"


class _Mapping(Model):
    name: LabelKey
    device_class_names: list[str] = Field(max_length=_MAX_MAPPINGS)
    sources: list[object] | None = None


class _Resources(Model):
    device_class_mappings: list[_Mapping] | None = Field(None, max_length=_MAX_MAPPINGS)


class _Configuration(Model):
    resources: _Resources | None = None
    feature_gates: dict[str, bool] | None = None


@dataclass(frozen=True)
class KueueConfig:
    quota_names: Mapping[str, str] = field(default_factory=dict)
    """The name under which Kueue counts each DeviceClass's devices.

    A class that Kueue charges by anything other than the number of devices is left out.
    """
    problem: str | None = None
    """Why the configuration cannot be read."""
    maps_extended_resources: bool = True
    """Whether a request for a class's extended resource is charged to the name that the class maps to."""

    @classmethod
    def of(cls, config_map: ConfigMap) -> "KueueConfig":
        text = config_map.get("data", {}).get(_KEY)
        if text is None:
            return cls(problem=f"it has no key {_KEY}")
        try:
            parsed = _Configuration.model_validate(load_yaml(text, _KEY))
        except GpuyardError as error:
            return cls(problem=str(error))
        except ValidationError as error:
            path = ".".join(map(str, error.errors()[0]["loc"])) or _KEY
            return cls(problem=f"{path} does not have the form that Kueue reads")
        quota_names: dict[str, str] = {}
        for mapping in (parsed.resources or _Resources()).device_class_mappings or ():
            if not mapping.sources:
                quota_names |= dict.fromkeys(mapping.device_class_names, mapping.name)
        return cls(quota_names, maps_extended_resources=_maps_extended_resources(config_map, parsed))


def _maps_extended_resources(config_map: ConfigMap, parsed: _Configuration) -> bool:
    gates = parsed.feature_gates or {}
    for gate in EXTENDED_RESOURCE_GATES:
        if gate in gates:
            return gates[gate]
    # Kueue's chart labels the ConfigMap with its release. Without that label, a current release is assumed.
    release = parse_version(config_map.get("metadata", {}).get("labels", {}).get(_RELEASE_LABEL, ""))
    return not release or release >= MAPS_EXTENDED_RESOURCES_FROM
