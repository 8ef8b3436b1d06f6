"""The agent's flags that say which GPUs are offered, and how."""

import re
from collections.abc import Iterator

import typer

from gpuyard.api.modes import ByPath
from gpuyard.vendors.registry import VENDORS


def vendors(text: str, flag: str = "--vendors") -> list[str]:
    return [_vendor(name, flag) for name in _items(text)]


def device_ids(text: str, flag: str) -> dict[str, set[int]]:
    found: dict[str, set[int]] = {}
    for vendor, value in _by_vendor(text, flag):
        if not re.fullmatch(r"0x[0-9a-f]{4}", value):
            raise typer.BadParameter(f"{value!r} is not a PCI device ID such as 0x56c0", param_hint=flag)
        found.setdefault(vendor, set()).add(int(value, 16))
    return found


def by_path(text: str) -> dict[str, ByPath]:
    try:
        return {vendor: ByPath(value) for vendor, value in _by_vendor(text, "--by-path")}
    except ValueError:
        raise typer.BadParameter(f"the modes are {', '.join(ByPath)}", param_hint="--by-path") from None


def _by_vendor(text: str, flag: str) -> Iterator[tuple[str, str]]:
    for vendor, _, value in (item.partition(":") for item in _items(text)):
        yield _vendor(vendor, flag), value


def _vendor(name: str, flag: str) -> str:
    if name not in VENDORS:
        raise typer.BadParameter(f"{name!r} is not one of the vendors {', '.join(VENDORS)}", param_hint=flag)
    return name


def _items(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()
