"""Chooses the device plugin config that the node follows, and says which devices it shares."""

from typing import NamedTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.domain.partitions.geometry import uniform_partitions
from gpuyard.domain.plugin_config import PluginConfig
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.resource_rules import ResourceRules

_MAX_NAMES_LISTED = 8
_rules_cache: dict[str, tuple[NodeState, ResourceRules]] = {}
"""Each vendor's rules for the last state that was asked about. They are needed once for every replica."""


class ConfigChoice(NamedTuple):
    config: PluginConfig | None = None
    """The config that the node follows, if any."""
    problem: str | None = None
    """What is wrong with the config that the node was asked to follow, as a sentence."""
    is_fallback: bool = False
    """Whether that config cannot be used, so that `config` is the one that the node followed before."""


def choose_config(state: NodeState, profile: VendorProfile) -> ConfigChoice:
    """The node's label outranks the policy's default. With neither, the node follows no config.

    A config that cannot be used changes nothing, so that a bad edit takes no replica away.
    """
    label = profile.plugin_config_label
    if not label or state.mode_of(profile.vendor) in (None, Mode.NONE) or not state.gpus.get(profile.vendor):
        return ConfigChoice()
    name = state.labels.get(label) or state.config.default_device_plugin_config
    if not name:
        return ConfigChoice()
    try:
        parsed = profile.parse_plugin_config(name, _text_of(state, name))
        for path, reason in parsed.unsupported.items():
            raise GpuyardError(f"the device plugin config {name!r:.80} has {path}, but {reason}")
    except GpuyardError as error:
        # A policy that names no ConfigMap any more has withdrawn its configs on purpose.
        last = state.last_plugin_config if state.plugin_configs is not None else None
        source = f"the label {label}" if state.labels.get(label) else "the policy's default"
        outcome = f"the node keeps the last usable config, {last.name!r}" if last else "it shares no GPU"
        return ConfigChoice(last, f"{source} is not applied, so {outcome}: {error}", is_fallback=True)
    for path, reason in parsed.unknown.items():
        problem = f"the device plugin config {name!r:.80} is applied without {path}: {reason}"
        return ConfigChoice(parsed.config, problem)
    return ConfigChoice(parsed.config)


def resource_rules(state: NodeState, profile: VendorProfile) -> ResourceRules:
    cached = _rules_cache.get(profile.vendor)
    if cached and cached[0] is state:
        return cached[1]
    allowed = [gpu for gpu in state.gpus.get(profile.vendor, ()) if state.allows(gpu)]
    config = choose_config(state, profile).config
    rules = ResourceRules(profile, state.config.mig_strategy, config, bool(uniform_partitions(allowed)))
    _rules_cache[profile.vendor] = state, rules
    return rules


def _text_of(state: NodeState, name: str) -> bytes:
    texts = state.plugin_configs
    if texts is None:
        raise GpuyardError(
            f"the policy has no nvidia.devicePluginConfigMap in which to find the config {name!r:.80}"
        )
    if isinstance(texts, str):
        raise GpuyardError(texts)
    if not texts:
        raise GpuyardError("the ConfigMap that nvidia.devicePluginConfigMap names is missing or empty")
    if name not in texts:
        names = ", ".join(sorted(texts)[:_MAX_NAMES_LISTED]) + (", ..." * (len(texts) > _MAX_NAMES_LISTED))
        raise GpuyardError(f"the device plugin's ConfigMap has no key {name!r:.80}; it has {names}")
    return texts[name]
