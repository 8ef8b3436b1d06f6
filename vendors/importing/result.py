"""Has each vendor's importer convert its documents, and joins the results into one installation."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.fields import DataKey
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.vendors.importing.conversion import Conversion, Omission
from gpuyard.vendors.importing.credentials import holds_credential
from gpuyard.vendors.importing.document import CONFIG_MAP, Document
from gpuyard.vendors.importing.fields import resource
from gpuyard.vendors.registry import importers

_DATA_KEYS = TypeAdapter(list[DataKey])
_MAX_CONFIG_MAP_BYTES = 1024 * 1024


@dataclass
class Imported(Conversion):
    """The conversions of all vendors together."""

    modes: dict[str, Mode] = field(default_factory=dict)
    """The mode that each vendor's settings ask for, where they say."""
    withheld_config_maps: list[str] = field(default_factory=list)
    """The names of the ConfigMaps that were left out because they may hold a credential."""
    unused: list[Document] = field(default_factory=list)
    """The documents that no importer had a use for."""

    @property
    def missing_config_maps(self) -> dict[str, Document]:
        wanted = self.wanted_config_maps
        return {name: referrer for name, referrer in wanted.items() if name not in self.given_config_maps}

    def policy_spec(self, mode: Mode) -> Json:
        spec = {"resourceRegistration": mode.value, "vendors": list(self.vendors)} | self.spec
        try:
            PolicySpec.model_validate(spec)
        except ValidationError as error:
            problem = error.errors()[0]
            path = ".".join(map(str, problem["loc"]))
            raise GpuyardError(f"the ClusterPolicy would be refused: spec.{path}: {problem['msg']}") from None
        return spec

    def objects(self, mode: Mode, policy_name: str, namespace: str) -> list[Json]:
        """Return the resources, each after those that it refers to."""
        config_maps = [
            {"apiVersion": "v1", "kind": CONFIG_MAP.name, "metadata": {"name": name, "namespace": namespace}}
            | content
            for name, content in sorted(self.config_maps.items())
        ]
        policy = resource("ClusterPolicy", policy_name, self.policy_spec(mode))
        return [*config_maps, policy, *self.resources]

    def values(self, mode: Mode, policy_name: str) -> Json:
        """Return the values with which the chart creates the same resources."""
        drivers = {
            item["metadata"]["name"]: item["spec"] for item in self.resources if item["kind"] == "GPUDriver"
        }
        values = {
            "policy": {"name": policy_name, "spec": self.policy_spec(mode)},
            "drivers": drivers,
            "configMaps": dict(sorted(self.config_maps.items())),
        }
        return {key: value for key, value in values.items() if value} | self.chart_values


def convert(
    documents: Sequence[Document],
    config_maps: Sequence[Document] = (),
    node_labels: Sequence[Mapping[str, str]] = (),
) -> Imported:
    """`config_maps` are those that were fetched because one of the documents names them."""
    given = {item.name: item for item in (*documents, *config_maps) if item.is_a(CONFIG_MAP)}
    by_vendor = {
        vendor: recognized
        for vendor, importer in importers().items()
        if (recognized := list(filter(importer.recognizes, documents)))
    }
    result = Imported(list(by_vendor), given)
    for vendor, recognized in by_vendor.items():
        conversion = Conversion(result.vendors, given, node_labels)
        importers()[vendor].convert(recognized, conversion)
        _add(result, vendor, conversion)
    used = {document for recognized in by_vendor.values() for document in recognized}
    used.update(given[name] for name in result.wanted_config_maps.keys() & given.keys())
    result.unused = [document for document in documents if document not in used]
    result.omissions = list(dict.fromkeys(result.omissions))
    return result


def _add(result: Imported, vendor: str, conversion: Conversion) -> None:
    if conversion.mode:
        result.modes[vendor] = conversion.mode
    for target, more in ((result.spec, conversion.spec), (result.chart_values, conversion.chart_values)):
        for path in _merge(target, more):
            reason = "another vendor's settings give the one field of gpuyard's another value, which is kept"
            result.omissions.append(Omission(f"the settings for {vendor}", path, reason))
    for name, content in conversion.config_maps.items():
        if any(map(holds_credential, _texts(name, content))):
            result.withheld_config_maps.append(name)
        else:
            result.config_maps[name] = content
    result.given_config_maps = {**conversion.given_config_maps, **result.given_config_maps}
    result.resources += conversion.resources
    result.secrets |= conversion.secrets
    result.wanted_config_maps |= conversion.wanted_config_maps
    result.optional_config_maps |= conversion.optional_config_maps
    result.omissions += conversion.omissions
    result.notes += conversion.notes


def _merge(target: Json, more: Json, prefix: str = "") -> list[str]:
    """Add what `target` lacks, and return the paths at which the two differ."""
    conflicts = []
    for key, value in more.items():
        present = target.setdefault(key, value)
        if isinstance(present, dict) and isinstance(value, dict) and present is not value:
            conflicts += _merge(present, value, f"{prefix}{key}.")
        elif isinstance(present, bool) and isinstance(value, bool):
            target[key] = present or value  # A feature that either stack has stays on.
        elif present != value:
            conflicts.append(prefix + key)
    return conflicts


def _texts(name: str, content: Json) -> list[str]:
    """Return the text of each of a ConfigMap's files, or raise GpuyardError if the API server refuses it."""
    texts: list[str] = []
    for section, files in content.items():
        subject = f"the ConfigMap {name}: {section}"
        if not (isinstance(files, dict) and all(isinstance(text, str) for text in files.values())):
            raise GpuyardError(f"{subject} must map each key to a string")
        try:
            _DATA_KEYS.validate_python(list(files))
            texts += files.values() if section == "data" else map(_decode, files.values())
        except ValidationError:
            raise GpuyardError(f"{subject} has a key that is not a file's name") from None
        except ValueError:
            raise GpuyardError(f"{subject} has a value that is not base64") from None
    if sum(map(len, texts)) > _MAX_CONFIG_MAP_BYTES:
        raise GpuyardError(f"the ConfigMap {name} is larger than 1 MiB")
    return texts


def _decode(encoded: str) -> str:
    """The zero bytes of UTF-16 are dropped, so that they do not hide a password."""
    return base64.b64decode(encoded).decode(errors="replace").replace("\0", "")
