"""The Secrets and ConfigMaps that a policy names. Of a Secret, no value is kept."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.domain import otlp_files
from gpuyard.domain.otlp_files import Source
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CONFIG_MAP, SECRET

METRICS_TOKEN: Source = ("secret", "gpuyard-metrics-reader", "token")
"""The chart makes this Secret, for the ServiceMonitors to scrape with."""

_KINDS = {"secret": SECRET, "configMap": CONFIG_MAP}


@dataclass(frozen=True)
class Referenced:
    version: str
    data: Mapping[str, str]


References = Mapping[tuple[str, str], Referenced | None]
"""By kind and name. None if there is no such object."""


def otlp_sources(spec: PolicySpec) -> list[Source]:
    return list(otlp_files.files(spec.effective_otlp.transport).values()) if spec.effective_otlp else []


async def read(client: Client, namespace: str, spec: PolicySpec) -> References:
    names = {source[:2] for source in otlp_sources(spec)}
    names |= {("configMap", name) for own in spec.daemons.values() if (name := own.config_map_override)}
    names |= {METRICS_TOKEN[:2]} if spec.resource_monitoring and spec.prometheus_integration else set()
    found: dict[tuple[str, str], Referenced | None] = dict.fromkeys(names)
    for kind, name in names:
        if item := await client.get_or_none(_KINDS[kind].path(namespace, name)):
            data = (item.get("binaryData") or {}) | (item.get("data") or {})
            hidden = dict.fromkeys(data, "")
            found[kind, name] = Referenced(
                item["metadata"]["resourceVersion"], hidden if kind == "secret" else data
            )
    return found


def need_polling(references: References) -> bool:
    """The metrics token does not change once it is there, so the periodic pass is enough for it."""
    if METRICS_TOKEN[:2] in references and missing(references, [METRICS_TOKEN]):
        return True
    return bool(references.keys() - {METRICS_TOKEN[:2]})


def missing(references: References, sources: Iterable[Source]) -> str | None:
    for kind, name, key in sources:
        if not (found := references.get((kind, name))):
            return f"there is no {_KINDS[kind].name} {name}"
        if key not in found.data:
            return f"the {_KINDS[kind].name} {name} has no {key}"
    return None
