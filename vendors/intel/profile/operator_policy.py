"""Reads the spec of a ClusterPolicy of Intel's operator, of any release, into the settings that it makes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from gpuyard.api.clusterpolicy import crd
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.vendors.importing.document import Document

# Every release's fields. gpuyard's policy has them under the same names, beside others that are its own.
_SECTIONS = {
    "dp": ("plugin", "levelzero", "allowIDs", "denyIDs", "byPathMode", "logLevel", "affinity"),
    "dra": ("image", "logLevel", "podHealthCheck", "manageBinding", "affinity"),
    "health": ("coreTemperatureThreshold", "memoryTemperatureThreshold", "checkIntervalSeconds"),
    "xpu": (
        *("image", "logLevel", "monitoringResource", "configMapOverride"),
        *("restartOnDeviceRecovery", "affinity", "otlp"),
    ),
}
_OTHER_FIELDS = (
    *("resourceRegistration", "resourceMonitoring", "useNFDLabeling", "prometheusIntegration", "logLevel"),
    *("enableKueue", "kueue", "nodeSelector", "tolerations", "pullSecret", "kernelModule"),
)
_EMPTY: tuple[object, ...] = (None, "", [], {})
_ID_LISTS = ("spec.dp.allowIDs", "spec.dp.denyIDs")
_MAX_DEVICE_ID = 0xFFFF


def read_spec(document: Document, on_unknown: Callable[[str], None]) -> Json:
    """Return the spec without its empty fields, and without the unknown ones, whose paths are reported."""
    spec: Json = _Reader(document, on_unknown).read(document.spec, _schema(), "spec")
    for name in ("allowIDs", "denyIDs"):
        if name in spec.get("dp", {}):
            spec["dp"][name] = [_device_id(entry) for entry in spec["dp"][name]]
    return spec


def without_defaults(spec: Json, schema: Json | None = None) -> Json:
    """Leave out what gpuyard does anyway, so that it conflicts with no other vendor's setting."""
    properties = (schema or _schema())["properties"]
    result = {}
    for name, value in spec.items():
        kept = without_defaults(value, properties[name]) if name in _SECTIONS else value
        if kept not in (*_EMPTY, properties[name].get("default")):
            result[name] = kept
    return result


class _Reader:
    def __init__(self, document: Document, on_unknown: Callable[[str], None]) -> None:
        self._document = document
        self._on_unknown = on_unknown

    def read(self, value: Any, schema: Json, path: str) -> Any:
        kind = schema.get("type")
        if kind == "array":
            self._require(isinstance(value, list), path, "a list")
            return [self.read(item, schema["items"], f"{path}[{index}]") for index, item in enumerate(value)]
        if kind == "object":
            self._require(isinstance(value, dict), path, "a mapping")
            return self._read_fields(value, schema, path) if "properties" in schema else dict(value)
        if kind == "boolean":
            self._require(isinstance(value, bool), path, "true or false")
        if kind == "integer":
            self._require(type(value) is int, path, "a whole number")
            # Intel's CRD does not bound the log levels, and a higher one is simply the most verbose.
            if path.endswith(".logLevel"):
                return min(max(value, schema["minimum"]), schema["maximum"])
        if kind == "string" and not path.startswith(_ID_LISTS):
            self._require(isinstance(value, str), path, "a string")
        return value

    def _read_fields(self, fields: Json, schema: Json, path: str) -> Json:
        result = {}
        for name, value in fields.items():
            # A build argument may have an empty value, but an empty name stands for no reference.
            keeps_empty = name in schema.get("required", ()) and name != "name" and value is not None
            if value in _EMPTY and not keeps_empty:
                continue
            if name not in schema["properties"]:
                self._on_unknown(f"{path}.{name}")
                continue
            read = self.read(value, schema["properties"][name], f"{path}.{name}")
            if read not in _EMPTY or keeps_empty:
                result[name] = read
        return result

    def _require(self, is_right: bool, path: str, expected: str) -> None:
        if not is_right:
            raise GpuyardError(f"{self._document.title}: {path} must be {expected}")


def _device_id(entry: object) -> object:
    """YAML reads an ID without quotes as a number, and the first releases took either case."""
    if type(entry) is int and 0 <= entry <= _MAX_DEVICE_ID:
        return f"{entry:#06x}"
    return entry.lower() if isinstance(entry, str) else entry


@cache
def _schema() -> Json:
    """Return the part of our own schema that Intel's policy shares, and the field that Intel has removed."""
    (version,) = crd.definition()["spec"]["versions"]
    ours = version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    properties = {name: ours[name] for name in _OTHER_FIELDS}
    for section, names in _SECTIONS.items():
        properties[section] = {
            "type": "object",
            "properties": {name: ours[section]["properties"][name] for name in names},
        }
    properties["dra"]["properties"]["deviceTaints"] = {"type": "boolean"}
    return {"type": "object", "properties": properties}
