"""Reads the parts of a ClusterPolicy that apply only to NVIDIA GPUs."""

from collections.abc import Collection

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import Mode
from gpuyard.vendors.policy import (
    NO_DRA_NODE,
    VendorSettings,
    deployed_exporter,
    exporter_requirements,
)

_VENDOR = "nvidia"
_NO_SERVED_NODE = "no node is in dp or dra mode"


def settings(spec: PolicySpec) -> VendorSettings:
    return VendorSettings(
        allow_ids=spec.nvidia.allow_ids,
        deny_ids=spec.nvidia.deny_ids,
        allow_mps=spec.nvidia.allow_mps,
        mig_strategy=spec.nvidia.mig_strategy,
        layout_config_map=spec.nvidia.mig_config_map,
        plugin_config_map=spec.nvidia.device_plugin_config_map,
        exporter=deployed_exporter(spec, _VENDOR, spec.dcgm_exporter),
        exporter_metric_names=spec.metrics.dcgm_names,
    )


def ignored_fields(spec: PolicySpec, modes: Collection[Mode]) -> dict[str, str]:
    reasons = {}
    if not settings(spec).exporter:
        reasons["dcgmExporter"] = exporter_requirements(_VENDOR)
    if Mode.DRA not in modes:
        reasons["nvidia.migOnDemand"] = NO_DRA_NODE
    if set(modes) <= {Mode.NONE}:
        for name in ("migStrategy", "devicePluginConfigMap", "defaultDevicePluginConfig"):
            reasons[f"nvidia.{name}"] = _NO_SERVED_NODE
    if _VENDOR not in spec.vendors:
        reasons["nvidia"] = f"{_VENDOR} is not in vendors"
    return reasons
