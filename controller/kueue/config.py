"""What Kueue's own configuration file says about DeviceClasses."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.fields import LabelKey, Model
from gpuyard.api.json_types import Json
from gpuyard.domain.documents import load_yaml
from gpuyard.kube.versions import parse_version

_KEY = "controller_manager_config.yaml"
_MAX_MAPPINGS = 1024
_RELEASE_LABEL = "app.kubernetes.io/version"

EXTENDED_RESOURCE_GATES = ("KueueDRAIntegrationExtendedResource", "DRAExtendedResources")
MAPS_EXTENDED_RESOURCES_FROM = (0, 19)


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
    """By DeviceClass. One that is charged by anything but its count is left out."""
    problem: str | None = None
    maps_extended_resources: bool = True
    """Whether a request for a class's extended resource is charged to the name that the class maps to."""

    @classmethod
    def of(cls, config_map: Json) -> "KueueConfig":
        try:
            document = load_yaml(config_map.get("data", {})[_KEY], _KEY)
            parsed = _Configuration.model_validate(document)
        except KeyError:
            return cls(problem=f"it has no key {_KEY}")
        except GpuyardError as error:
            return cls(problem=str(error))
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"])) or _KEY
            return cls(problem=f"{where} does not have the form that Kueue reads")
        resources, gates = parsed.resources or _Resources(), parsed.feature_gates or {}
        mappings = [mapping for mapping in resources.device_class_mappings or () if not mapping.sources]
        # Kueue's chart puts its release on the ConfigMap. Without the label, it is taken to be a current one.
        release = parse_version(config_map.get("metadata", {}).get("labels", {}).get(_RELEASE_LABEL, ""))
        by_default = not () < release < MAPS_EXTENDED_RESOURCES_FROM
        return cls(
            {name: mapping.name for mapping in mappings for name in mapping.device_class_names},
            maps_extended_resources=next(
                (gates[g] for g in EXTENDED_RESOURCE_GATES if g in gates), by_default
            ),
        )
