"""Which of a policy's fields do nothing, and why."""

from collections.abc import Collection, Iterator, Mapping

from gpuyard.api.clusterpolicy.disruption import Disruption
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.fields import Model
from gpuyard.api.modes import ByPath, Mode

_OWN_AGENT = "gpuyard's agent takes the place of Intel's plugins"

NEVER = {
    "dp.plugin": _OWN_AGENT,
    "dp.levelzero": _OWN_AGENT,
    "dra.image": _OWN_AGENT,
}


def ignored_fields(spec: PolicySpec, modes: Collection[Mode]) -> dict[str, str]:
    """By path, for the fields that are set to anything. `modes` has the policy's and the nodes'."""
    reasons = dict(NEVER)
    for mode in {Mode.DP, Mode.DRA} - {spec.resource_registration}:
        reasons[f"{mode}.affinity"] = f"resourceRegistration is not {mode}"
    if not spec.resource_monitoring:
        reasons["prometheusIntegration"] = "resourceMonitoring is off"
    if not (spec.resource_monitoring and spec.prometheus_integration):
        reasons["prometheus"] = "it needs resourceMonitoring and prometheusIntegration"
    if Mode.DP not in modes and not (spec.prometheus_integration or spec.daemons or spec.xpu.otlp):
        reasons["resourceMonitoring"] = (
            "it acts in dp mode, with prometheusIntegration, xpu or dcgmExporter; /metrics is always on"
        )
    if Mode.DP not in modes and spec.dp.by_path_mode is not ByPath.SINGLE:
        reasons["dp.byPathMode"] = "no node is in dp mode"
    for vendor, section in (("nvidia", "dcgmExporter"), ("intel", "xpu")):
        if vendor not in spec.daemons:
            reasons[section] = f"it needs its image, resourceMonitoring, and {vendor} in vendors"
    reasons["xpu.otlp"] = (
        "" if spec.resource_monitoring else "resourceMonitoring is off; spec.otlp needs none"
    )
    if Mode.DP not in modes:
        reasons |= dict.fromkeys(("xpu.monitoringResource", "nvidia.migStrategy"), "no node is in dp mode")
    if Mode.DRA not in modes:
        reasons |= dict.fromkeys(("nvidia.migOnDemand", "dra.manageBinding"), "no node is in dra mode")
    if not spec.health.evict_pods and spec.disruption.cooldown_seconds != Disruption().cooldown_seconds:
        reasons["disruption.cooldownSeconds"] = "health.evictPods is off"
    if not spec.validation.enabled:
        reasons["validation.gate"] = "validation.enabled is off"
    if not spec.runtime.configure:
        reasons["runtime"] = "runtime.configure names no runtime"
    if not spec.enable_kueue:
        reasons["kueue"] = "enableKueue is off"
    if not spec.inventory.exporters:
        reasons |= dict.fromkeys(("inventory.repeatHours", "inventory.maxBacklog"), "there is no exporter")
    if "nvidia" not in spec.vendors:
        reasons["nvidia"] = "nvidia is not in vendors"
    if "intel" not in spec.vendors:
        reasons |= dict.fromkeys(
            ("dp.allowIDs", "dp.denyIDs", "dp.byPathMode", "kernelModule"), "intel is not in vendors"
        )
    found = dict.fromkeys(_unknown(spec, ""), "this release of the controller does not know it")
    for path, value in _set_fields(spec.stored()):
        reason = reasons.get(path, reasons.get(path.partition(".")[0]))
        if reason and _says_anything(value) and not _is_default(spec, path):
            found[path] = reason
    return {f"spec.{path}": reason for path, reason in sorted(found.items())}


def _says_anything(value: object) -> bool:
    return value is not False and value not in ("", [], {}, None)


def _is_default(spec: PolicySpec, path: str) -> bool:
    """The API server fills these in as soon as their section is there, as it is for `xpu.otlp` alone."""
    section, _, name = path.partition(".")
    own = {
        "xpu": spec.xpu,
        "dcgmExporter": spec.dcgm_exporter,
        "nvidia": spec.nvidia,
        "runtime": spec.runtime,
    }.get(section)
    return own is not None and name not in own.model_dump(by_alias=True, exclude_defaults=True)


def _set_fields(stored: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for name, value in stored.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", item) for inner, item in value.items())
        else:
            yield name, value


def _unknown(model: Model, prefix: str) -> Iterator[str]:
    yield from (prefix + name for name in model.model_extra or ())
    for name, field in type(model).model_fields.items():
        if isinstance(value := getattr(model, name), Model):
            yield from _unknown(value, f"{prefix}{field.alias}.")
