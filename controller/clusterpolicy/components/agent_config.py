"""Builds the settings that the agent's pods get from the policy."""

from gpuyard.api.clusterpolicy.for_agent import agent_settings
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.domain.agent_config import AgentConfig


def agent_config(spec: PolicySpec) -> AgentConfig:
    """Lists are sorted, so that reordering one in the policy rolls no pod."""
    filters = spec.id_filters.items()
    return AgentConfig(
        **{setting.name: setting.value for setting in agent_settings(spec)},
        vendors=tuple(sorted(spec.vendors)),
        allow_ids={vendor: tuple(sorted(ids.allow_ids)) for vendor, ids in filters if ids.allow_ids},
        deny_ids={vendor: tuple(sorted(ids.deny_ids)) for vendor, ids in filters if ids.deny_ids},
        by_path=dict(spec.by_path_modes.items()),
        vendor_metrics=tuple(sorted(spec.with_vendor_metrics)),
        no_vendor_metrics=tuple(sorted(spec.without_vendor_metrics)),
    )
