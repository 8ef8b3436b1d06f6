"""Finds the fields of a ClusterPolicy that are set but have no effect, and says why."""

from collections.abc import Collection, Iterator

from gpuyard.api.clusterpolicy.remediation import RemediationMode
from gpuyard.api.clusterpolicy.spec import UNUSED_FIELDS, PolicySpec
from gpuyard.api.fields import Model
from gpuyard.api.modes import Mode
from gpuyard.vendors.policy import NO_DRA_NODE
from gpuyard.vendors.registry import vendor_policies, vendor_settings


def ignored_fields(spec: PolicySpec, modes: Collection[Mode]) -> dict[str, str]:
    """Return the reason for each ignored field, by path. `modes` has the policy's mode and the nodes'."""
    reasons = _common_reasons(spec, modes)
    for policy in vendor_policies().values():
        reasons |= policy.ignored_fields(spec, modes)
    ignored = dict.fromkeys(_unknown_fields(spec), "this release of the controller does not know the field")
    for path, value in _changed_fields(spec):
        section = path.partition(".")[0]
        reason = reasons.get(path, reasons.get(section))
        if reason and _asks_for_something(value):
            ignored[path] = reason
    return {f"spec.{path}": reason for path, reason in sorted(ignored.items())}


def _common_reasons(spec: PolicySpec, modes: Collection[Mode]) -> dict[str, str]:
    """Return why each field or section that belongs to no vendor would have no effect, if it were set."""
    reasons = dict.fromkeys(UNUSED_FIELDS, "gpuyard's agent replaces the component that the field configures")
    for mode in {Mode.DP, Mode.DRA} - {spec.resource_registration}:
        reasons[f"{mode}.affinity"] = f"resourceRegistration is not {mode}"
    if not spec.prometheus_integration:
        reasons["prometheus"] = "prometheusIntegration is off"
    if Mode.DP not in modes and not _needs_resource_monitoring(spec):
        reasons["resourceMonitoring"] = (
            "the field matters only in dp mode or with a vendor's exporter; the agent always serves /metrics"
        )
    if Mode.DRA not in modes:
        reasons["dra.manageBinding"] = NO_DRA_NODE
    if not spec.health.evict_pods:
        reasons["disruption.cooldownSeconds"] = "health.evictPods is off"
    if spec.health.remediation.mode is RemediationMode.OFF:
        reasons["health.remediation"] = "health.remediation.mode is off"
    if not spec.validation.enabled:
        reasons["validation.gate"] = "validation.enabled is off"
    if not spec.runtime.configure:
        reasons["runtime"] = "runtime.configure lists no container runtime"
        reasons["runtime.runtimeClasses"] = ""  # This field needs no runtime to be configured.
    if not spec.enable_kueue:
        reasons["kueue"] = "enableKueue is off"
    if not spec.inventory.exporters:
        for path in ("inventory.repeatHours", "inventory.maxBacklog"):
            reasons[path] = "inventory.exporters lists no exporter"
    return reasons


def _needs_resource_monitoring(spec: PolicySpec) -> bool:
    has_exporter = any(settings.exporter for settings in vendor_settings(spec).values())
    has_vendor_otlp = spec.effective_otlp is not spec.otlp
    # Intel's operator wants the field beside prometheusIntegration, so policies commonly have both.
    return spec.prometheus_integration or has_exporter or has_vendor_otlp


def _asks_for_something(value: object) -> bool:
    return value is not False and value not in ("", [], {}, None)


def _changed_fields(spec: PolicySpec) -> Iterator[tuple[str, object]]:
    """Yield the path and value of each field of the spec, or of a section, that differs from its default.

    Being set is not enough, because the API server fills in a section's defaults once the section exists.
    """
    for name, value in spec.model_dump(mode="json", by_alias=True, exclude_defaults=True).items():
        if isinstance(value, dict):
            for inner_name, inner_value in value.items():
                yield f"{name}.{inner_name}", inner_value
        else:
            yield name, value


def _unknown_fields(model: Model, prefix: str = "") -> Iterator[str]:
    for name in model.model_extra or ():
        yield prefix + name
    for name, field in type(model).model_fields.items():
        value = getattr(model, name)
        if isinstance(value, Model):
            yield from _unknown_fields(value, f"{prefix}{field.alias}.")
