"""Recognizes the GPU Operator's resources, Helm values and configuration files by their content."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.domain.documents import as_json, load_yaml
from gpuyard.vendors.importing.conversion import Conversion
from gpuyard.vendors.importing.document import Document, DocumentKind
from gpuyard.vendors.importing.fields import set_field
from gpuyard.vendors.importing.settings import (
    Keys,
    Setting,
    Settings,
    flatten,
    is_empty,
    overlay,
    scalar_text,
)

CLUSTER_POLICY = DocumentKind("nvidia.com/v1", "ClusterPolicy", "clusterpolicies")
GPU_CLUSTER = DocumentKind("nvidia.com/v1alpha1", "GPUCluster", "gpuclusters")
NVIDIA_DRIVER = DocumentKind("nvidia.com/v1alpha1", "NVIDIADriver", "nvidiadrivers")

_CHART = "gpu-operator"
_SECTIONS = frozenset(
    [
        "ccManager",
        "cdi",
        "clusterPolicy",
        "daemonsets",
        "dcgm",
        "dcgmExporter",
        "devicePlugin",
        "draDriver",
        "driver",
        "gdrcopy",
        "gds",
        "gfd",
        "gpuCluster",
        "hostPaths",
        "kataManager",
        "kataSandboxDevicePlugin",
        "mig",
        "migManager",
        "nfd",
        "node-feature-discovery",
        "nodeStatusExporter",
        "operator",
        "platform",
        "psa",
        "psp",
        "sandboxDevicePlugin",
        "sandboxWorkloads",
        "toolkit",
        "validator",
        "vfioManager",
        "vgpuDeviceManager",
        "vgpuManager",
    ]
)
# The charts of NVIDIA's device plugin and of gpuyard have some of those sections too, and these besides.
_OTHER_CHARTS = frozenset(("config", "migStrategy", "runtimeClassName", "policy", "agent"))
_ONLY_THE_OPERATOR = frozenset(("operator", "driver", "toolkit", "mig", "migManager", "dcgmExporter"))
# These are the kinds with which Flux, k3s and Argo CD install a chart.
_RELEASE_KINDS = ("HelmRelease", "HelmChart", "HelmChartConfig", "Application")
# The chart gives these values to the resources under other names.
_RENAMED: dict[Keys, Keys] = {
    ("driver", "nvidiaDriverCRD", "enabled"): ("driver", "useNvidiaDriverCRD"),
    ("driver", "upgradePolicy", "gpuPodDeletion"): ("driver", "upgradePolicy", "podDeletion"),
}
# These are the chart's defaults that matter here, and that a ClusterPolicy does not have by itself.
_CHART_DEFAULTS: Json = {
    "mig.strategy": "single",
    "nfd.enabled": True,
    "dcgm.enabled": False,
    "dcgmExporter.serviceMonitor.enabled": True,
    "dcgmExporter.serviceMonitor.interval": "15s",
    "driver.upgradePolicy.autoUpgrade": True,
    "driver.nvidiaDriverCRD.deployDefaultCR": True,
}
_POLICY_DEFAULTS: Json = {"dcgm.enabled": True}
# A GPUCluster has no driver section, since its drivers come only from NVIDIADrivers.
_GPU_CLUSTER_DEFAULTS: Json = {"driver.enabled": False, "driver.useNvidiaDriverCRD": True}


def is_values(document: Document) -> bool:
    if document.kind:
        return document.kind in _RELEASE_KINDS and any(map(_names_chart, _chart_names(document)))
    keys = document.body.keys()
    is_other_chart = keys & _OTHER_CHARTS and not keys & _ONLY_THE_OPERATOR
    return not keys or bool(_subcharts(document.body) or (keys & _SECTIONS and not is_other_chart))


def operator_settings(documents: Sequence[Document], conversion: Conversion) -> Settings | None:
    """Lay the documents over each other: values in their order, as Helm does, and then the resources.

    Return None if there are neither.
    """
    values = list(filter(is_values, documents))
    resources = [
        *_obeyed(documents, CLUSTER_POLICY, conversion),
        *_obeyed(documents, GPU_CLUSTER, conversion),
    ]
    if not (values or resources):
        return None
    flat: dict[Keys, Setting] = {}
    for document in values:
        for prefix, tree in _values_of(document, conversion):
            overlay(flat, {_renamed(keys): item for keys, item in flatten(document, tree, prefix).items()})
    for document in resources:
        layer = flatten(document, document.spec, "spec.")
        layer = {
            keys: setting
            for keys, setting in layer.items()
            if keys not in flat or not is_empty(setting.value)
        }
        layer = {keys: setting for keys, setting in layer.items() if setting.value is not None}
        for keys in sorted(layer.keys() & flat.keys()):
            earlier = flat[keys]
            if (
                earlier.document in values
                and not is_empty(earlier.value)
                and scalar_text(earlier.value) != scalar_text(layer[keys].value)
            ):
                conversion.omit(
                    earlier.document, earlier.path, f"{document.title} has another value, which wins"
                )
        overlay(flat, layer)
    if values:
        source, prefix, defaults = values[-1], "", _CHART_DEFAULTS
    else:
        source, prefix = resources[0], "spec."
        defaults = _POLICY_DEFAULTS if source.is_a(CLUSTER_POLICY) else _GPU_CLUSTER_DEFAULTS
    for path, value in defaults.items():
        keys = tuple(path.split("."))
        if keys not in flat or is_empty(flat[keys].value):
            flat[keys] = Setting(source, prefix + path, value)
    return Settings(conversion, (resources or values)[-1], flat)


def _obeyed(documents: Sequence[Document], kind: DocumentKind, conversion: Conversion) -> list[Document]:
    """The operator obeys one object of a kind. Further documents of that name are Kustomize's patches."""
    found = [document for document in documents if document.is_a(kind)]
    first = min(found, key=lambda item: item.text_at("status", "state") == "ignored", default=None)
    obeyed = [document for document in found if first and document.name == first.name]
    for document in found:
        if document not in obeyed:
            conversion.omit(document, "spec", f"the operator obeys only one {kind.name}, which is imported")
    return obeyed


def _renamed(keys: Keys) -> Keys:
    return (*_RENAMED[keys[:3]], *keys[3:]) if keys[:3] in _RENAMED else keys


def _names_chart(name: str) -> bool:
    return _CHART in name and not any(vendor in name for vendor in ("amd", "intel"))


def _subcharts(tree: Json) -> list[str]:
    """Return the keys under which an umbrella chart's values have the operator's."""
    return [key for key, value in tree.items() if _names_chart(key) and isinstance(value, dict)]


def _argo_sources(document: Document) -> Iterator[tuple[str, Json]]:
    several = document.at("spec", "sources")
    numbered = enumerate(several if isinstance(several, list) else ())
    sources = {"spec.source": document.at("spec", "source")} | {f"spec.sources[{n}]": s for n, s in numbered}
    return ((path, source) for path, source in sources.items() if isinstance(source, dict))


def _chart_names(document: Document) -> list[str]:
    names = [document.at("spec", "chart", "spec", "chart") or document.text_at("spec", "chart")]
    names += [source.get("chart") for _, source in _argo_sources(document)]
    return [name for name in names if name and isinstance(name, str)] or [document.name]


def _values_of(document: Document, conversion: Conversion) -> Iterator[tuple[str, Json]]:
    """Yield each tree of the operator's values in a document, with the path that it is under."""
    for prefix, tree in _release_values(document, conversion) if document.kind else [("", document.body)]:
        subcharts = _subcharts(tree)
        if len(subcharts) > 1:
            listed = ", ".join(subcharts)[:200]
            raise GpuyardError(f"{document.title} has values for {listed}; give only those of the one in use")
        if not subcharts:
            yield prefix, tree
            continue
        for key in tree:
            if key not in subcharts and not is_empty(tree[key]):
                conversion.omit(document, f"{prefix}{key:.100}", "this belongs to the umbrella chart")
        yield f"{prefix}{subcharts[0]}.", tree[subcharts[0]]


def _release_values(document: Document, conversion: Conversion) -> Iterator[tuple[str, Json]]:
    holders = {"spec": document.spec} | {
        f"{path}.helm": source["helm"]
        for path, source in _argo_sources(document)
        if isinstance(source.get("helm"), dict) and _names_chart(str(source.get("chart") or _CHART))
    }
    for path, holder in holders.items():
        for key in ("valuesFrom", "valueFiles", "valuesSecrets", "fileParameters", "postRenderers"):
            if holder.get(key):
                reason = "import does not follow this; give it the output of `helm get values` instead"
                conversion.omit(document, f"{path}.{key}", reason)
        for key in ("values", "valuesObject", "valuesContent"):
            tree = holder.get(key)
            subject = f"{document.title}: {path}.{key}"
            if isinstance(tree, str):
                tree = as_json(load_yaml(tree, subject, last_key_wins=True))
            if not isinstance(tree, dict | None):
                raise GpuyardError(f"{subject} must be a mapping")
            yield f"{path}.{key}.", tree or {}
        for key in ("parameters", "set"):
            yield from _assignments(document, f"{path}.{key}", holder.get(key), conversion)


def _assignments(
    document: Document, path: str, given: Any, conversion: Conversion
) -> Iterator[tuple[str, Json]]:
    """Read the counterparts of Helm's `--set`."""
    if isinstance(given, list):
        given = {str(item.get("name")): item.get("value") for item in given if isinstance(item, dict)}
    for name, value in given.items() if isinstance(given, dict) else ():
        if "[" in name or "\\" in name or name.count(".") > 8:
            reason = "import reads only plain paths here; give it the output of `helm get values` instead"
            conversion.omit(document, f"{path}.{name:.100}", reason)
        else:
            tree: Json = {}
            set_field(tree, name, value)
            yield f"{path}.", tree
