"""What Kueue's own configuration file says about DeviceClasses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pydantic import Field, ValidationError

from gpuyard.api.documents import load_yaml
from gpuyard.api.errors import GpuyardError
from gpuyard.api.fields import LabelKey, Model
from gpuyard.controller.gpuclasses.variants import CLASS_DOMAIN
from gpuyard.kube.client import Json

_KEY = "controller_manager_config.yaml"
_MAX_MAPPINGS = 1024


class _Mapping(Model):
    name: LabelKey
    device_class_names: list[str] = Field(max_length=_MAX_MAPPINGS)
    sources: list[object] | None = None


class _Resources(Model):
    device_class_mappings: list[_Mapping] | None = Field(None, max_length=_MAX_MAPPINGS)


class _Configuration(Model):
    resources: _Resources | None = None


@dataclass(frozen=True)
class KueueConfig:
    quota_names: Mapping[str, str] = field(default_factory=dict)
    """By DeviceClass. One that is charged by anything but its count is left out."""
    problem: str | None = None

    @classmethod
    def of(cls, config_map: Json) -> "KueueConfig":
        try:
            document = load_yaml(config_map.get("data", {})[_KEY], _KEY)
            resources = _Configuration.model_validate(document).resources or _Resources()
        except KeyError:
            return cls(problem=f"it has no key {_KEY}")
        except GpuyardError as error:
            return cls(problem=str(error))
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"])) or _KEY
            return cls(problem=f"{where} does not have the form that Kueue reads")
        mappings = [mapping for mapping in resources.device_class_mappings or () if not mapping.sources]
        return cls({name: mapping.name for mapping in mappings for name in mapping.device_class_names})

    def quota_name(self, device_class: str) -> str:
        return self.quota_names.get(device_class, _advised(device_class))


def mapping_lines(device_classes: Iterable[str]) -> str:
    entries = (f"  - name: {_advised(name)}\n    deviceClassNames: [{name}]" for name in device_classes)
    return "\n".join(("resources:", "  deviceClassMappings:", *entries))


def _advised(device_class: str) -> str:
    """For a GPUClass it is the extended resource, which is short enough and is then counted alike."""
    variant = device_class.removesuffix(f".{CLASS_DOMAIN}")
    return f"dra.{device_class}" if variant == device_class else f"{CLASS_DOMAIN}/{variant}"
