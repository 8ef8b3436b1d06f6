"""Parses NVIDIA's opaque claim configuration. A field that we do not know is refused, and never ignored."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from decimal import Decimal

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.device_config import DeviceConfig, DeviceKind, MpsConfig
from gpuyard.domain.gpu import MIB

API_VERSION = "resource.nvidia.com/v1beta1"
DEVICE_KINDS = {
    "GpuConfig": DeviceKind.WHOLE,
    "MigDeviceConfig": DeviceKind.PARTITION,
    "VfioDeviceConfig": DeviceKind.VFIO,
}

_INTERVALS = ("Default", "Short", "Medium", "Long")
_THREADS = "defaultActiveThreadPercentage"
_LIMIT = "defaultPinnedDeviceMemoryLimit"
_LIMITS = "defaultPerDevicePinnedMemoryLimit"
_UNITS = {
    "": 1,
    **{unit: 1000**power for power, unit in enumerate("kMGT", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGT", 1)},
}


def read_config(parameters: object) -> DeviceConfig:
    given = _section(parameters, "parameters", "apiVersion", "kind", "sharing", "iommu")
    _choice(given.get("apiVersion"), "apiVersion", [API_VERSION])
    kind = _choice(given.get("kind"), "kind", DEVICE_KINDS)
    config = DeviceConfig(kind, DEVICE_KINDS[kind])
    if config.form is DeviceKind.VFIO:
        _section(given, "parameters", "apiVersion", "kind", "iommu")
        return _with_iommu(config, given.get("iommu", {}))
    _section(given, "parameters", "apiVersion", "kind", "sharing")
    return _with_sharing(config, given["sharing"]) if "sharing" in given else config


def _with_iommu(config: DeviceConfig, given: object) -> DeviceConfig:
    iommu = _section(given, "iommu", "backendPolicy", "enableAPIDevice")
    policies = "LegacyOnly", "PreferIommuFD"
    policy = _choice(iommu.get("backendPolicy") or policies[0], "iommu.backendPolicy", policies)
    api_device = _boolean(iommu.get("enableAPIDevice", False), "iommu.enableAPIDevice")
    return replace(config, prefer_iommufd=policy == policies[1], api_device=api_device)


def _with_sharing(config: DeviceConfig, given: object) -> DeviceConfig:
    sharing = _section(given, "sharing", "strategy", "timeSlicingConfig", "mpsConfig")
    if _choice(sharing.get("strategy"), "sharing.strategy", ("TimeSlicing", "MPS")) == "MPS":
        _section(sharing, "sharing, with MPS,", "strategy", "mpsConfig")
        return replace(config, mps=_mps(sharing.get("mpsConfig", {}), "sharing.mpsConfig"))
    allowed = ["timeSlicingConfig"] if config.form is DeviceKind.WHOLE else []  # A partition has no interval.
    _section(sharing, f"sharing, with TimeSlicing in a {config.kind},", "strategy", *allowed)
    path = "sharing.timeSlicingConfig"
    interval = _section(sharing.get("timeSlicingConfig", {}), path, "interval").get("interval", "Default")
    return replace(config, time_slice=_INTERVALS.index(_choice(interval, f"{path}.interval", _INTERVALS)))


def _mps(given: object, path: str) -> MpsConfig:
    mps = _section(given, path, _THREADS, _LIMIT, _LIMITS, "multiUser")
    threads = mps.get(_THREADS)
    if threads is not None and not (type(threads) is int and 0 <= threads <= 100):
        raise GpuyardError(f"{path}.{_THREADS} is {threads!r:.80}, and must be a whole number from 0 to 100")
    limits = _section(mps.get(_LIMITS, {}), f"{path}.{_LIMITS}")
    return MpsConfig(
        threads,
        _mebibytes(mps[_LIMIT], f"{path}.{_LIMIT}") if _LIMIT in mps else None,
        {key: _mebibytes(limit, f"{path}.{_LIMITS}[{key!r:.80}]") for key, limit in limits.items()},
        _boolean(mps.get("multiUser", False), f"{path}.multiUser"),
    )


def _section(value: object, path: str, *fields: str) -> Mapping[str, object]:
    """Return an object without its null fields. If `fields` are given, refuse any other field."""
    if not isinstance(value, Mapping):
        raise GpuyardError(f"{path} must be an object")
    if fields and (unknown := sorted(value.keys() - set(fields))):
        raise GpuyardError(f"{path} may not have the field {unknown[0]!r:.80}")
    return {name: inner for name, inner in value.items() if inner is not None}


def _choice(value: object, path: str, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise GpuyardError(f"{path} is {value!r:.80}, and must be {' or '.join(choices)}")
    return value


def _boolean(value: object, path: str) -> bool:
    if not isinstance(value, bool):
        raise GpuyardError(f"{path} is {value!r:.80}, and must be true or false")
    return value


def _mebibytes(value: object, path: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)(?:([kMGT]|[KMGT]i)|([eE][0-9]{1,2}))?", str(value))
    amount = int(Decimal(match[1] + (match[3] or "")) * _UNITS[match[2] or ""]) // MIB if match else 0
    if not 0 < amount <= 2**30:
        raise GpuyardError(f"{path} is {value!r:.80}, and must be a quantity from 1Mi to 1024Ti")
    return amount
