"""Builds the settings that the agent's pods get from the policy."""

from gpuyard.api.clusterpolicy.for_agent import agent_settings
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.vendors.registry import vendor_settings


def agent_config(spec: PolicySpec) -> AgentConfig:
    """Lists are sorted, so that reordering one in the policy rolls no pod."""
    by_vendor = sorted(vendor_settings(spec).items())
    return AgentConfig(
        **{setting.name: setting.value for setting in agent_settings(spec)},
        vendors=tuple(sorted(spec.vendors)),
        allow_ids={vendor: tuple(sorted(each.allow_ids)) for vendor, each in by_vendor if each.allow_ids},
        deny_ids={vendor: tuple(sorted(each.deny_ids)) for vendor, each in by_vendor if each.deny_ids},
        by_path={vendor: each.by_path_mode for vendor, each in by_vendor if each.by_path_mode},
        vendor_metrics=tuple(vendor for vendor, each in by_vendor if each.exporter_metric_names),
        no_vendor_metrics=tuple(vendor for vendor, each in by_vendor if each.hides_exporter_metric_names),
    )
