"""Turns the GPU Operator's general settings into fields of the ClusterPolicy and values of the chart."""

import re
from typing import Any

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL, Mode
from gpuyard.vendors.importing.conversion import Conversion
from gpuyard.vendors.importing.fields import carry, set_field
from gpuyard.vendors.importing.settings import Settings, scalar_text
from gpuyard.vendors.nvidia.profile.importer import leftovers

_OPERANDS_LABEL = "nvidia.com/gpu.deploy.operands"
_STOCK_RUNTIME_CLASSES = PolicySpec.model_fields["runtime"].default.runtime_classes
_NAME = "[a-z0-9][a-z0-9.-]{0,252}"
# Each setting has its value in gpuyard's chart, and the pattern that the chart accepts.
_CHART_TEXTS = {
    "hostPaths.kubeletRootDir": ("agent.kubeletRoot", r"/[\w./-]{0,58}"),
    "daemonsets.priorityClassName": ("agent.priorityClassName", _NAME),
    "operator.priorityClassName": ("controller.priorityClassName", _NAME),
    "operator.logging.level": ("controller.logLevel", "debug|error"),
}
_CHART_TREES = {
    "operator.nodeSelector": ("controller.nodeSelector", dict),
    "operator.affinity": ("controller.affinity", dict),
    "operator.tolerations": ("controller.tolerations", list),
}


def convert(settings: Settings, conversion: Conversion) -> None:
    _device_plugin(settings, conversion)
    _monitoring(settings, conversion)
    _tolerations(settings, conversion)
    _runtime_class(settings, conversion)
    _chart_values(settings, conversion)
    _driver_root(settings, conversion)
    if conversion.mode is not Mode.DRA and settings.flag("toolkit.enabled", default=True):
        conversion.notes.append(
            "The result changes no container runtime. If containerd is older than 2.0, it may have CDI on "
            "only through the operator's toolkit; then set runtime.configure when you remove the operator."
        )
    if excluded := sum(labels.get(_OPERANDS_LABEL) == "false" for labels in conversion.node_labels):
        conversion.notes.append(
            f"The label {_OPERANDS_LABEL}=false keeps the operator off {excluded} of the nodes, but not "
            f"gpuyard. To keep their GPUs from being advertised, label them {MODE_LABEL}=none first."
        )


def _changed(settings: Settings, path: str) -> Any:
    """Return a setting's value, unless that is one of the operator's defaults."""
    value = settings.value(path)
    return None if leftovers.is_default(path, value) else value


def _device_plugin(settings: Settings, conversion: Conversion) -> None:
    # With no strategy in its ClusterPolicy, the operator leaves the plugin at its own default.
    unset = "none" if conversion.mode is Mode.DP else ""
    path = "mig.strategy"
    strategy = settings.text(path, unset).lower()
    if strategy not in ("", "none", "single", "mixed"):
        raise settings.error(path, "none, single or mixed")
    carry(settings, path, strategy, PolicySpec, conversion.spec, "nvidia.migStrategy")
    if settings.flag("draDriver.featureGates.MPSSupport"):
        set_field(conversion.spec, "nvidia.allowMPS", value=True)
    if settings.flag("draDriver.featureGates.DynamicMIG"):
        set_field(conversion.spec, "nvidia.migOnDemand", value=True)
    if settings.flag("draDriver.featureGates.PassthroughSupport"):
        set_field(conversion.spec, "dra.manageBinding", value=True)
    if not settings.flag("devicePlugin.enabled", default=True):
        return
    fatal: list[int] = []
    for variable, field in (
        ("DP_ENABLE_HEALTHCHECKS", "hardware"),
        ("DP_DISABLE_HEALTHCHECKS", "application"),
    ):
        path = f"devicePlugin.env.{variable}"
        words = scalar_text(settings.value(path, "")).replace(",", " ").split()
        if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
            settings.omit(path, "the agent always checks health, and health.xids takes only lists of Xids")
            continue
        # An Xid that is in both lists counts as enabled.
        xids = sorted(set(map(int, words)) - set(fatal))
        carry(settings, path, xids, PolicySpec, conversion.spec, f"health.xids.{field}")
        fatal = xids


def _monitoring(settings: Settings, conversion: Conversion) -> None:
    spec = conversion.spec
    if not settings.flag("dcgmExporter.enabled", default=True):
        # Such a cluster usually has another exporter, beside which each GPU would be counted twice.
        set_field(spec, "metrics.dcgmNames", value=False)
        return
    section = "dcgmExporter.serviceMonitor"
    if not settings.flag(f"{section}.enabled"):
        settings.skip(section)
        return
    spec["prometheusIntegration"] = True
    path = f"{section}.interval"
    carry(settings, path, settings.text(path), PolicySpec, spec, "prometheus.interval")
    path = f"{section}.additionalLabels"
    carry(settings, path, settings.labels(path), PolicySpec, spec, "prometheus.labels")


def _tolerations(settings: Settings, conversion: Conversion) -> None:
    """Without this field the agent tolerates every taint, which covers the operator's default."""
    path = "daemonsets.tolerations"
    given = _changed(settings, path) or []
    if not (isinstance(given, list) and all(isinstance(item, dict) for item in given)):
        raise settings.error(path, "a list of tolerations")
    tolerations = [
        {key: value if key == "tolerationSeconds" else scalar_text(value) for key, value in item.items()}
        for item in ({key: value for key, value in item.items() if value not in (None, "")} for item in given)
    ]
    if tolerations and len(conversion.vendors) > 1:
        settings.omit(path, "one agent serves both vendors, so it tolerates every taint")
    elif all(map(_is_valid_toleration, tolerations)):
        carry(settings, path, tolerations, PolicySpec, conversion.spec, "tolerations")
    else:
        settings.omit(path, "the API server would refuse one of these, so the agent tolerates every taint")


def _is_valid_toleration(item: Json) -> bool:
    """These are the rules that the CRD has beyond its model."""
    return (
        item.keys() <= {"key", "operator", "value", "effect", "tolerationSeconds"}
        and ("value" not in item if item.get("operator") == "Exists" else "key" in item)
        and ("tolerationSeconds" not in item or item.get("effect") == "NoExecute")
    )


def _runtime_class(settings: Settings, conversion: Conversion) -> None:
    path = "operator.runtimeClass"
    name = settings.text(path)
    if name and name not in _STOCK_RUNTIME_CLASSES:
        classes = [*_STOCK_RUNTIME_CLASSES, name]
        carry(settings, path, classes, PolicySpec, conversion.spec, "runtime.runtimeClasses")


def _chart_values(settings: Settings, conversion: Conversion) -> None:
    values = conversion.chart_values
    for path, (target, pattern) in _CHART_TEXTS.items():
        text = settings.text(path).rstrip("/")
        if not text or leftovers.is_default(path, text):
            continue
        if re.fullmatch(pattern, text):
            set_field(values, target, text)
        else:
            settings.omit(path, f"the chart's value {target} does not accept this value")
    for path, (target, expected) in _CHART_TREES.items():
        if value := _changed(settings, path):
            if not isinstance(value, expected):
                raise settings.error(path, "a mapping" if expected is dict else "a list")
            set_field(values, target, settings.labels(path) if "Selector" in path else value)
    if settings.flag("platform.openshift"):
        set_field(values, "openshift.enabled", value=True)
    path = "operator.imagePullSecrets"
    if names := settings.names(path):
        if not all(re.fullmatch(_NAME, name) for name in names):
            raise settings.error(path, "a list of the names of Secrets")
        values["imagePullSecrets"] = [{"name": name} for name in names]
        conversion.secrets.update(names)


def _driver_root(settings: Settings, conversion: Conversion) -> None:
    path = "hostPaths.driverInstallDir"
    root = settings.text(path).rstrip("/")
    if not root or leftovers.is_default(path, root):
        return
    if settings.flag("driver.enabled", default=True):
        settings.omit(path, "a GPUDriver installs at /run/nvidia/driver; set agent.driverRoot until then")
    elif root.startswith("/usr/") or not re.fullmatch(r"/[\w./-]{1,255}", root):
        # Talos keeps the libraries there, in folders that are not laid out like a root.
        settings.omit(
            path, "the agent searches /usr for the driver by itself, unless agent.driverRoot is set"
        )
    else:
        set_field(conversion.chart_values, "agent.driverRoot", root)
