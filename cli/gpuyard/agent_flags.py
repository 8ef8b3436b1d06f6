"""Parses the flags of `gpuyard agent` that override the settings in `--policy-config`.

Each parser returns None for a flag that was not given.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import typer

from gpuyard.api.health import XidClass
from gpuyard.api.modes import ByPath
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.vendors.other_stacks import switch_labels
from gpuyard.vendors.registry import VENDORS


def merged_config(config_json: str | None, **flags: Any) -> AgentConfig:
    """Return the settings in `--policy-config`, or the defaults, with the flags that are not None applied."""
    try:
        config = AgentConfig.from_json(config_json or "{}")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--policy-config") from None
    for vendor in config.vendors:
        _require_vendor(vendor, "--policy-config")
    config = replace(config, **{name: value for name, value in flags.items() if value is not None})
    _refuse_contradictions(config)
    return config


def vendors(text: str | None, flag: str) -> tuple[str, ...] | None:
    return None if text is None else tuple(_require_vendor(name, flag) for name in _items(text))


def switches(text: str | None) -> frozenset[str]:
    labels = frozenset(_items(text or ""))
    if unknown := labels.difference(switch_labels()):
        raise typer.BadParameter(
            f"{min(unknown)!r} is not a label by which an operator runs a component",
            param_hint="--operator-switches",
        )
    return labels


def device_ids(text: str | None, flag: str) -> dict[str, list[str]] | None:
    if text is None:
        return None
    found: dict[str, list[str]] = {}
    for vendor, value in _by_vendor(text, flag):
        if not re.fullmatch(r"0x[0-9a-f]{4}", value):
            raise typer.BadParameter(f"{value!r} is not a PCI device ID such as 0x56c0", param_hint=flag)
        found.setdefault(vendor, []).append(value)
    return found


def by_path(text: str | None) -> dict[str, ByPath] | None:
    if text is None:
        return None
    try:
        return {vendor: ByPath(value) for vendor, value in _by_vendor(text, "--by-path")}
    except ValueError:
        raise typer.BadParameter(f"the modes are {', '.join(ByPath)}", param_hint="--by-path") from None


def xids(text: str | None, flag: str) -> tuple[int, ...] | None:
    if text is None:
        return None
    for item in _items(text):
        if not re.fullmatch("[1-9][0-9]{0,2}", item):
            raise typer.BadParameter(f"{item!r:.20} is not an Xid from 1 to 999", param_hint=flag)
    return tuple(map(int, _items(text)))


def _refuse_contradictions(config: AgentConfig) -> None:
    if both := set(config.vendor_metrics) & set(config.no_vendor_metrics):
        raise typer.BadParameter(f"{min(both)} is in --no-vendor-metrics too", param_hint="--vendor-metrics")
    xids_by_class = {
        XidClass.HARDWARE: set(config.hardware_xids),
        XidClass.APPLICATION: set(config.application_xids),
        XidClass.IGNORED: set(config.ignored_xids),
    }
    for first, second in combinations(xids_by_class, 2):
        if repeated := xids_by_class[first] & xids_by_class[second]:
            raise typer.BadParameter(
                f"{min(repeated)} is in --{first}-xids too", param_hint=f"--{second}-xids"
            )


def _by_vendor(text: str, flag: str) -> Iterator[tuple[str, str]]:
    for item in _items(text):
        vendor, _, value = item.partition(":")
        yield _require_vendor(vendor, flag), value


def _require_vendor(name: str, flag: str) -> str:
    if name not in VENDORS:
        raise typer.BadParameter(f"{name!r} is not one of the vendors {', '.join(VENDORS)}", param_hint=flag)
    return name


def _items(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()
