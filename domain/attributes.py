"""The ResourceSlice attributes that devices of every vendor have, and their encoding for the API server.

One invalid value makes the API server reject a whole ResourceSlice, so every value goes through `encode`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gpuyard.api.names import DOMAIN, EXTENDED_RESOURCE_ATTRIBUTE, INTEGRATED, STANDARD_DOMAIN
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import pci_id

MAX_VALUE_BYTES = 64


@dataclass(frozen=True)
class Version:
    """A version as a driver spells it. It is published as a semantic version."""

    raw: str | None


Attributes = Mapping[str, str | int | bool | Version | None]
"""A device's attributes by name. None, and a Version with no number in it, are not published."""


def common_attributes(gpu: Gpu) -> Attributes:
    """Return the standard and the vendor-neutral attributes of a device."""
    # A missing attribute aborts a CEL selector, so an unknown string is published as empty.
    return {
        f"{STANDARD_DOMAIN}/pciBusID": gpu.address,
        f"{STANDARD_DOMAIN}/pcieRoot": gpu.pci.root,
        f"{STANDARD_DOMAIN}/numaNode": gpu.pci.numa_node,
        f"{DOMAIN}/vendor": gpu.vendor,
        f"{DOMAIN}/type": _device_type(gpu),
        f"{DOMAIN}/model": gpu.product_name or "",
        f"{DOMAIN}/serial": gpu.serial or "",
        f"{DOMAIN}/chassisSerial": gpu.chassis_serial or "",
        f"{DOMAIN}/pciDeviceID": pci_id(gpu.pci.device_id) or "",
        f"{DOMAIN}/linkGroup": link_group(gpu),
        f"{DOMAIN}/memoryMiB": 0 if gpu.integrated else gpu.device_memory_mib,
        # NVIDIA's devices go without this one, because a shared MIG device has no room for it.
        INTEGRATED: gpu.integrated,
        f"{DOMAIN}/shared": gpu.sharing is not None,
        f"{DOMAIN}/classes": gpu.classes,
        EXTENDED_RESOURCE_ATTRIBUTE: gpu.extended_resource,
    }


def _device_type(gpu: Gpu) -> str:
    if gpu.passthrough:
        return "vfio"
    return "partition" if gpu.partition else gpu.type


def link_group(gpu: Gpu) -> str:
    """Return the value that linked GPUs share.

    A GPU with no links gets a unique value, so that `matchAttribute` never pairs two unlinked GPUs.
    """
    if gpu.partition:
        return f"alone-{gpu.address}-{gpu.partition.start}"
    return gpu.link_group or f"alone-{gpu.address}"


def encode(attributes: Attributes) -> dict[str, dict[str, str | int | bool]]:
    """Return the attributes in the form that a ResourceSlice has, with strings cut to the API's limit."""
    encoded: dict[str, dict[str, str | int | bool]] = {}
    for name, value in attributes.items():
        match value:
            case bool():
                encoded[name] = {"bool": value}
            case int():
                encoded[name] = {"int": value}
            case str():
                encoded[name] = {"string": value.encode()[:MAX_VALUE_BYTES].decode(errors="ignore")}
            case Version(raw) if version := semver(raw or ""):
                encoded[name] = {"version": version}
    return encoded


def semver(raw: str) -> str | None:
    """Return the nearest semantic version, or None if the text has no number.

    `535.54.03` becomes `535.54.3`, `595.84` becomes `595.84.0`, and a fourth part is dropped.
    """
    match = re.match(r"v?([0-9]{1,18})(?:\.([0-9]{1,18}))?(?:\.([0-9]{1,18}))?", raw.strip())
    return ".".join(str(int(part)) for part in match.groups("0")) if match else None


def memory_capacity(gpu: Gpu) -> dict[str, str]:
    amount = gpu.device_memory_mib
    return {"memory": mebibytes(amount)} if amount else {}


def mebibytes(amount: int) -> str:
    """Format a quantity as the API server stores it, so that a slice reads back as we wrote it."""
    for unit in ("Mi", "Gi"):
        if amount % 1024:
            return f"{amount}{unit}"
        amount //= 1024
    return f"{amount}Ti"
