"""Reads the Secrets and ConfigMaps that a policy names. A Secret's keys are kept, but never its values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.domain import otlp_files
from gpuyard.domain.otlp_files import Source
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CONFIG_MAP, SECRET
from gpuyard.vendors.registry import vendor_settings

METRICS_TOKEN: Source = ("secret", "gpuyard-metrics-reader", "token")
"""The chart creates this Secret, for the ServiceMonitors to scrape with."""

_METRICS_SECRET = METRICS_TOKEN[:2]
_KINDS = {"secret": SECRET, "configMap": CONFIG_MAP}


@dataclass(frozen=True)
class Referenced:
    version: str
    """The object's resource version."""
    data: Mapping[str, str]


References = Mapping[tuple[str, str], Referenced | None]
"""The objects by kind and name. The value is None for an object that does not exist."""


def otlp_sources(spec: PolicySpec) -> list[Source]:
    otlp = spec.effective_otlp
    return list(otlp_files.files(otlp.transport).values()) if otlp else []


async def read(client: Client, namespace: str, spec: PolicySpec) -> References:
    """Fetch each object by name. A watch would need the permission to read every Secret."""
    references: dict[tuple[str, str], Referenced | None] = dict.fromkeys(_named_objects(spec))
    for kind, name in references:
        item = await client.get_or_none(_KINDS[kind].path(namespace, name))
        if item:
            data = (item.get("binaryData") or {}) | (item.get("data") or {})
            if kind == "secret":
                data = dict.fromkeys(data, "")
            references[kind, name] = Referenced(item["metadata"]["resourceVersion"], data)
    return references


def need_polling(references: References) -> bool:
    """Return whether to read them again soon. The metrics token does not change once it exists."""
    if _METRICS_SECRET in references and missing(references, [METRICS_TOKEN]):
        return True
    return bool(references.keys() - {_METRICS_SECRET})


def missing(references: References, sources: Iterable[Source]) -> str | None:
    """Return a message about the first of these objects or keys that does not exist."""
    for kind, name, key in sources:
        referenced = references.get((kind, name))
        if not referenced:
            return f"there is no {_KINDS[kind].name} {name}"
        if key not in referenced.data:
            return f"the {_KINDS[kind].name} {name} has no {key}"
    return None


def _named_objects(spec: PolicySpec) -> set[tuple[str, str]]:
    names = {(kind, name) for kind, name, _ in otlp_sources(spec)}
    for settings in vendor_settings(spec).values():
        if settings.exporter and settings.exporter.config_map_override:
            names.add(("configMap", settings.exporter.config_map_override))
    if spec.prometheus_integration:
        names.add(_METRICS_SECRET)
    return names
