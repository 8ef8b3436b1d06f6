"""Reads the parts of a ClusterPolicy that apply only to Intel GPUs."""

from collections.abc import Collection

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import Mode
from gpuyard.vendors.policy import NO_DP_NODE, VendorSettings, deployed_exporter, exporter_requirements

_VENDOR = "intel"


def settings(spec: PolicySpec) -> VendorSettings:
    return VendorSettings(
        allow_ids=spec.dp.allow_ids,
        deny_ids=spec.dp.deny_ids,
        by_path_mode=spec.dp.by_path_mode,
        exporter=deployed_exporter(spec, _VENDOR, spec.xpu),
        exporter_metric_names=spec.metrics.xpu_names,
    )


def ignored_fields(spec: PolicySpec, modes: Collection[Mode]) -> dict[str, str]:
    reasons = {}
    if not settings(spec).exporter:
        reasons["xpu"] = exporter_requirements(_VENDOR)
    if spec.resource_monitoring:
        # The agents push to this endpoint even if XPU Manager is not deployed.
        reasons["xpu.otlp"] = ""
    else:
        reasons["xpu.otlp"] = "resourceMonitoring is off; use spec.otlp, which works without it"
    if Mode.DP not in modes:
        reasons["dp.byPathMode"] = NO_DP_NODE
        reasons["xpu.monitoringResource"] = NO_DP_NODE
    if _VENDOR not in spec.vendors:
        for path in ("dp.allowIDs", "dp.denyIDs", "dp.byPathMode", "kernelModule"):
            reasons[path] = f"{_VENDOR} is not in vendors"
    return reasons
