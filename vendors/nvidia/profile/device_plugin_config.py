"""Reads one config of NVIDIA's device plugin, which the node label `nvidia.com/device-plugin.config` names.

A text means here what it means to that plugin, so that a node offers the same before and after a takeover.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.api.limits import MAX_PLUGIN_CONFIG_BYTES, MAX_REPLICAS
from gpuyard.api.modes import MigStrategy
from gpuyard.domain.documents import load_yaml
from gpuyard.domain.plugin_config import ParsedPluginConfig, PluginConfig

CONFIG_LABEL = "nvidia.com/device-plugin.config"

_DOMAIN = "nvidia.com/"
_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-([0-9]+c\.)?[0-9]+g\.[0-9]+gb([.-](me|all|gfx))*)")
_MAX_RESOURCE_LENGTH = 63
_MAX_RESOURCES = 64

_UNKNOWN = "NVIDIA's device plugin has no such setting"
_IGNORED_UPSTREAM = "NVIDIA's device plugin ignores it too"
_CDI = "containers get their GPUs and the driver through CDI"
_DRIVER_ROOT = "the agent finds the driver by itself, or under the chart's driverRoot"
_NO_MPS = "gpuyard runs MPS only for ResourceClaims, with nvidia.allowMPS, and not for extended resources"

# Why each of these has no effect here. One that is false or empty is not in use, and is not reported.
_IGNORED_FLAGS = {
    "failOnInitError": "the agent reports a missing driver and waits for it",
    "mpsRoot": _NO_MPS,
    "nvidiaDriverRoot": _DRIVER_ROOT,
    "nvidiaDevRoot": _DRIVER_ROOT,
    "gdrcopyEnabled": "containers do not get GDRCopy's device",
    "gdsEnabled": "gpuyard has no GPUDirect Storage",
    "mofedEnabled": "containers do not get RDMA devices with their GPUs; use an RDMA device plugin",
    "useNodeFeatureAPI": "the controller writes the node labels itself",
    "deviceDiscoveryStrategy": "the agent always finds GPUs through NVML",
    "gfd": "the controller writes the node labels itself",
}
_IGNORED_PLUGIN_FLAGS = {
    "passDeviceSpecs": _CDI,
    "deviceListStrategy": _CDI,
    "deviceIDStrategy": _CDI,
    "cdiAnnotationPrefix": _CDI,
    "nvidiaCTKPath": _CDI,
    "containerDriverRoot": _DRIVER_ROOT,
}


def parse(name: str, text: str | bytes) -> ParsedPluginConfig:
    """Return the config with the key `name`, or raise a GpuyardError that names it and the faulty setting."""
    parsed = _parse_once(name, text)
    if isinstance(parsed, str):
        raise GpuyardError(parsed)
    return parsed


@lru_cache(maxsize=8)
def _parse_once(name: str, text: str | bytes) -> ParsedPluginConfig | str:
    """The agent asks again at every change of its state, so an error's message is cached too."""
    try:
        return _Parser(name).parse(text)
    except GpuyardError as error:
        return str(error)


class _Parser:
    def __init__(self, name: str) -> None:
        self._name = name
        self._source = f"the device plugin config {name!r:.80}"
        self._ignored: dict[str, str] = {}
        self._unknown: dict[str, str] = {}

    def parse(self, text: str | bytes) -> ParsedPluginConfig:
        if len(text) > MAX_PLUGIN_CONFIG_BYTES:
            raise GpuyardError(f"{self._source} is larger than {MAX_PLUGIN_CONFIG_BYTES // 1024} KiB")
        document = load_yaml(text, self._source, last_key_wins=True)
        if document is None:  # A failed export leaves such a file, which must not take the replicas away.
            raise GpuyardError(f"{self._source} is empty; to share nothing, write `version: v1`")
        root = self._section(document, "", "version", "flags", "resources", "sharing", "imex")
        self._expect(root.get("version") in (None, "", "v1"), "version", "v1")
        self._note_ignored(root, "", {"resources": _IGNORED_UPSTREAM, "imex": "gpuyard has no IMEX channels"})
        sharing = self._section(root.get("sharing"), "sharing.", "timeSlicing", "mps")
        unsupported = {"sharing.mps": _NO_MPS} if sharing.get("mps") is not None else {}
        slicing: Mapping[str, Any] = {}
        replicas: dict[str, int] = {}
        if "timeSlicing" in sharing and not unsupported:  # MPS outranks time slicing.
            keys = ("renameByDefault", "failRequestsGreaterThanOne", "resources")
            slicing = self._section(sharing["timeSlicing"], "sharing.timeSlicing.", *keys, any_case=False)
            replicas = self._replicas(slicing.get("resources"))
        if self._unknown and not (replicas or unsupported):
            # A misspelled `sharing` would otherwise read as a valid config that takes every replica away.
            path, reason = next(iter(self._unknown.items()))
            raise GpuyardError(f"{self._source} shares nothing, and has {path}: {reason}")
        strategy, packs = self._flags(root.get("flags"))
        config = PluginConfig(
            self._name,
            strategy,
            replicas,
            renames=self._switch(slicing, "renameByDefault"),
            one_per_container=self._switch(slicing, "failRequestsGreaterThanOne"),
            packs=packs,
        )
        return ParsedPluginConfig(config, unsupported, self._ignored, self._unknown)

    def _flags(self, given: object) -> tuple[MigStrategy | None, bool]:
        """Return the MIG strategy, and whether replicas are packed."""
        flags = self._section(given, "flags.", "migStrategy", "plugin", *_IGNORED_FLAGS)
        self._note_ignored(flags, "flags.", _IGNORED_FLAGS)
        policy_key = "sharedDevicesAllocationPolicy"
        plugin = self._section(flags.get("plugin"), "flags.plugin.", policy_key, *_IGNORED_PLUGIN_FLAGS)
        self._note_ignored(plugin, "flags.plugin.", _IGNORED_PLUGIN_FLAGS)
        strategy = self._choice(flags.get("migStrategy"), "flags.migStrategy", "none", "single", "mixed")
        policy = self._choice(plugin.get(policy_key), f"flags.plugin.{policy_key}", "distributed", "packed")
        return MigStrategy(strategy) if strategy else None, policy == "packed"

    def _replicas(self, entries: Any) -> dict[str, int]:
        path = "sharing.timeSlicing.resources"
        is_list = isinstance(entries, list) and 0 < len(entries) <= _MAX_RESOURCES
        self._expect(is_list, path, f"a list of 1 to {_MAX_RESOURCES} resources")
        replicas: dict[str, int] = {}
        for index, given in enumerate(entries):
            prefix = f"{path}[{index}]."
            entry = self._section(given, prefix, "name", "replicas", "rename", "devices", any_case=False)
            name = entry.get("name")
            self._expect(name and isinstance(name, str), f"{prefix}name", "a resource such as nvidia.com/gpu")
            count: Any = entry.get("replicas")
            is_count = type(count) is int and 2 <= count <= MAX_REPLICAS
            self._expect(is_count, f"{prefix}replicas", f"a number from 2 to {MAX_REPLICAS}")
            if entry.get("rename"):
                self._ignored[f"{prefix}rename"] = _IGNORED_UPSTREAM
            if entry.get("devices", "all") != "all":
                self._ignored[f"{prefix}devices"] = f"{_IGNORED_UPSTREAM}, and shares every device"
            resource = _DOMAIN + str(name).strip().lower().removeprefix(_DOMAIN)
            if len(resource) <= _MAX_RESOURCE_LENGTH and _RESOURCE.fullmatch(resource):
                # NVIDIA's plugin numbers the replicas of every entry from 0, so the largest count wins.
                replicas[resource] = max(count, replicas.get(resource, 0))
            else:
                self._unknown[f"{prefix}name"] = f"no GPU or MIG instance has the resource {name!r:.70}"
        return replicas

    def _section(self, given: Any, prefix: str, *keys: str, any_case: bool = True) -> dict[str, Any]:
        """Return the known keys of a mapping, and note the others.

        NVIDIA's plugin accepts a key in any case, except inside `timeSlicing`.
        """
        self._expect(given is None or isinstance(given, dict), prefix.rstrip(".") or "the text", "a mapping")
        known = {key.lower() if any_case else key: key for key in keys}
        section = {}
        for key, value in (given or {}).items():
            if spelled := known.get(str(key).lower() if any_case else key):
                section[spelled] = value
            else:
                self._unknown[f"{prefix}{repr(str(key))[1:-1]:.60}"] = _UNKNOWN
        return section

    def _note_ignored(self, section: Mapping[str, Any], prefix: str, reasons: Mapping[str, str]) -> None:
        for key, reason in reasons.items():
            value = section.get(key)
            if any(value.values()) if isinstance(value, dict) else value:
                self._ignored[prefix + key] = reason

    def _switch(self, slicing: Mapping[str, Any], key: str) -> bool:
        value = slicing.get(key)
        self._expect(value is None or isinstance(value, bool), f"sharing.timeSlicing.{key}", "true or false")
        return bool(value)

    def _choice(self, value: object, path: str, *choices: str) -> str | None:
        chosen = value.strip().lower() if isinstance(value, str) else value
        self._expect(chosen is None or chosen in choices, path, f"one of {', '.join(choices)}")
        return None if chosen is None else str(chosen)

    def _expect(self, condition: object, path: str, should: str) -> None:
        if not condition:
            raise GpuyardError(f"in {self._source}, {path} must be {should}")
