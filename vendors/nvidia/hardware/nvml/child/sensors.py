"""Reads a GPU's sensors and error counters through NVML."""

import ctypes
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

import pynvml

from gpuyard.domain.telemetry import Measure
from gpuyard.vendors.nvidia.hardware.nvml.child.queries import optional, small_field
from gpuyard.vendors.nvidia.profile import fabric_health
from gpuyard.vendors.nvidia.profile.readings import GpuReading
from gpuyard.vendors.nvidia.profile.temperatures import limits

Reading = tuple[Measure, float | None]

_EVERY_LINK = 2**32 - 1
# A field's ID and scope, and then its type, status and value. pynvml's attributes would double a check's CPU.
_ASKED_FIELD = struct.Struct("II32x")
_FIELD = struct.Struct("24xII8s")
_VALUE_TYPES = "dILQqiH"
# The recovery actions that mean a reset of the GPU or its bus, now or once it is drained, or a reboot. The
# other actions concern the fabric.
_RESETS = (1, 2, 4, 6, 7)
_REBOOTS = (2, 7)
_THROTTLE_BITS = {
    Measure.POWER_THROTTLED: 0x84,
    Measure.HEAT_THROTTLED: 0x60,
    Measure.OTHERWISE_THROTTLED: 0x08,
}
_PCIE_DIRECTIONS = {
    Measure.PCIE_SENDING: pynvml.NVML_PCIE_UTIL_TX_BYTES,
    Measure.PCIE_RECEIVING: pynvml.NVML_PCIE_UTIL_RX_BYTES,
}
# Without GPM, NVML blocks for 20 ms for each direction, so they are read only as often as DCGM Exporter does.
_PCIE_SECONDS = 30
# Repairs and wear change a few times in a GPU's life.
_WEAR_SECONDS = 60
_NANOSECONDS = (Measure.HARDWARE_SLOWED_FOR, Measure.POWER_BRAKED_FOR)

# For each measure: NVML's function, its arguments, and the factor to the base unit.
_QUERIES = (
    (Measure.CORE_TEMPERATURE, "Temperature", (pynvml.NVML_TEMPERATURE_GPU,), 1),
    (Measure.POWER, "PowerUsage", (), 1e-3),
    (Measure.ENERGY, "TotalEnergyConsumption", (), 1e-3),
    (Measure.CORE_CLOCK, "ClockInfo", (pynvml.NVML_CLOCK_SM,), 1e6),
    (Measure.MEMORY_CLOCK, "ClockInfo", (pynvml.NVML_CLOCK_MEM,), 1e6),
    (Measure.PCIE_REPLAYS, "PcieReplayCounter", (), 1),
    # The arguments choose corrected (0) or uncorrected (1) errors, then volatile (0) or aggregate (1) counts.
    (Measure.ECC_CORRECTED, "TotalEccErrors", (0, 0), 1),
    (Measure.ECC_UNCORRECTED, "TotalEccErrors", (1, 0), 1),
    (Measure.ECC_CORRECTED_EVER, "TotalEccErrors", (0, 1), 1),
    (Measure.ECC_UNCORRECTED_EVER, "TotalEccErrors", (1, 1), 1),
)
_FIELDS = {
    Measure.MEMORY_TEMPERATURE: (pynvml.NVML_FI_DEV_MEMORY_TEMP, 0),
    Measure.RESET_WANTED: (pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, 0),
    Measure.PAGES_RETIRED_CORRECTED: (pynvml.NVML_FI_DEV_RETIRED_SBE, 0),
    Measure.PAGES_RETIRED_UNCORRECTED: (pynvml.NVML_FI_DEV_RETIRED_DBE, 0),
    Measure.RETIREMENT_PENDING: (pynvml.NVML_FI_DEV_RETIRED_PENDING, 0),
    Measure.HARDWARE_SLOWED_FOR: (pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN, 0),
    Measure.POWER_BRAKED_FOR: (pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN, 0),
}
_LINK_FIELDS = {
    Measure.LINK_SENT: (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, _EVERY_LINK),
    Measure.LINK_RECEIVED: (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, _EVERY_LINK),
    Measure.LINK_FLIT_ERRORS: (pynvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL, 0),
    Measure.LINK_DATA_ERRORS: (pynvml.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL, 0),
    Measure.LINK_REPLAYS: (pynvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL, 0),
    Measure.LINK_RECOVERIES: (pynvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL, 0),
}
# Newer GPUs have no totals. Hopper has the first three of these, and Blackwell the last.
_FIELDS_OF_EACH_LINK = (
    (Measure.LINK_FLIT_ERRORS, pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC),
    (Measure.LINK_REPLAYS, pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY),
    (Measure.LINK_RECOVERIES, pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY),
    (Measure.LINK_RECOVERIES, pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS),
)


class GpuSensors:
    """Measures one GPU. It remembers the values that are slow to read or that need two readings."""

    def __init__(self) -> None:
        self._pcie: dict[Measure, float] = {}
        self._pcie_expires = float("-inf")
        self._link_total: tuple[float, float] | None = None
        self._wear: dict[Measure, float] = {}
        self._wear_expires = float("-inf")

    def measure(
        self, handle: object, reading: GpuReading, activity: Mapping[Measure, float]
    ) -> dict[Measure, float]:
        """`activity` has the GPU's means from GPM, if there are any."""
        values = _measure(handle, reading.links_answering or 0) | self._repairs_and_wear(handle)
        if reading.links_answering:
            values |= _fabric_health(handle)
            values[Measure.LINKS_UP] = _links_up(handle, reading)
        if not _PCIE_DIRECTIONS.keys() <= activity.keys():
            values |= self._pcie_throughput(handle)
        return {**values, **self.link_throughput(values), **activity}

    def link_throughput(self, values: Mapping[Measure, float]) -> dict[Measure, float]:
        """Return NVLink's throughput.

        It is unknown at the first reading, and after a reset of the counters.
        """
        if Measure.LINK_SENT not in values or Measure.LINK_RECEIVED not in values:
            return {}
        now = time.monotonic()
        total = values[Measure.LINK_SENT] + values[Measure.LINK_RECEIVED]
        then, before = self._link_total or (now, total)
        self._link_total = now, total
        if now == then or total < before:
            return {}
        return {Measure.LINK_THROUGHPUT: (total - before) / (now - then)}

    def _pcie_throughput(self, handle: object) -> dict[Measure, float]:
        if time.monotonic() > self._pcie_expires:
            rates = {name: _get("PcieThroughput", handle, way) for name, way in _PCIE_DIRECTIONS.items()}
            self._pcie = {name: rate * 1024 for name, rate in rates.items() if rate is not None}
            self._pcie_expires = time.monotonic() + _PCIE_SECONDS
        return self._pcie

    def _repairs_and_wear(self, handle: object) -> dict[Measure, float]:
        if time.monotonic() > self._wear_expires:
            wear: dict[Measure, float] = {}
            if repairs := _get("RepairStatus", handle):
                wear[Measure.REPAIR_PENDING] = int(any(repairs))
            sram = pynvml.c_nvmlEccSramErrorStatus_v1_t()
            if optional(pynvml.nvmlDeviceGetSramEccErrorStatus, handle, ctypes.byref(sram)) is not None:
                wear[Measure.SRAM_THRESHOLD_EXCEEDED] = int(bool(sram.bThresholdExceeded))
            self._wear = wear
            self._wear_expires = time.monotonic() + _WEAR_SECONDS
        return self._wear


def instance_memory(device: object) -> dict[Measure, float]:
    """Return a MIG device's memory, or nothing if the device has been destroyed."""
    return {name: value for name, value in _memory(device) if value is not None}


def _links_up(handle: object, reading: GpuReading) -> int:
    """Count the NVLinks that work. One that was not active in `reading` may only sleep to save power."""
    active = {link.number for link in reading.links}
    others = [number for number in range(reading.links_answering or 0) if number not in active]
    if not others:
        return len(active)
    states = _fields(handle, [(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, number) for number in others])
    return len(active) + sum(
        state in (pynvml.NVML_NVLINK_STATE_ACTIVE, pynvml.NVML_NVLINK_STATE_SLEEP) for state in states
    )


def _fabric_health(handle: object) -> dict[Measure, float]:
    """Return the fabric's health, which means nothing until the GPU has registered with the fabric."""
    for version in (pynvml.c_nvmlGpuFabricInfo_v3_t, pynvml.c_nvmlGpuFabricInfo_v2_t):
        info = version()
        if optional(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.byref(info)) is not None:
            if info.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED or info.status != pynvml.NVML_SUCCESS:
                break
            return fabric_health.measures(getattr(info, "healthSummary", 0), info.healthMask)
    return {}


def _measure(handle: object, links: int) -> dict[Measure, float]:
    readings = (*_scalars(handle), *_load(handle), *_memory(handle), *_rows(handle), *_throttling(handle))
    values = {name: value for name, value in (*readings, *_field_values(handle, links)) if value is not None}
    for name, field in _FIELDS_OF_EACH_LINK:
        if links and name not in values:
            counts = _fields(handle, [(field, link) for link in range(links)])
            if known := [count for count in counts if count is not None]:
                values[name] = sum(known)
    return values | _temperature_limits(handle, values.get(Measure.CORE_TEMPERATURE))


def _temperature_limits(handle: object, celsius: float | None) -> dict[Measure, float]:
    margin = _get("MarginTemperature", handle)
    field = pynvml.NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT
    return limits(
        celsius=celsius,
        margin=margin,
        slowdown_margin=None if margin is None else small_field(handle, field),
        slowdown=_get("TemperatureThreshold", handle, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
        memory_maximum=_get("TemperatureThreshold", handle, pynvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX),
    )


def _get(name: str, handle: object, *arguments: int) -> Any:
    return optional(getattr(pynvml, f"nvmlDeviceGet{name}"), handle, *arguments)


def _scalars(handle: object) -> Iterator[Reading]:
    for name, query, arguments, factor in _QUERIES:
        if (value := _get(query, handle, *arguments)) is not None:
            yield name, round(value * factor, 3)


def _load(handle: object) -> Iterator[Reading]:
    if rates := _get("UtilizationRates", handle):
        yield from ((Measure.BUSY, rates.gpu / 100), (Measure.MEMORY_BUSY, rates.memory / 100))
    for name, engine in ((Measure.ENCODER_BUSY, "Encoder"), (Measure.DECODER_BUSY, "Decoder")):
        if rate := _get(f"{engine}Utilization", handle):
            yield name, rate[0] / 100


def _memory(handle: object) -> Iterator[Reading]:
    if memory := _get("MemoryInfo", handle, pynvml.nvmlMemory_v2) or _get("MemoryInfo", handle):
        yield from ((Measure.MEMORY_USED, memory.used), (Measure.MEMORY_FREE, memory.free))
        yield Measure.MEMORY_RESERVED, getattr(memory, "reserved", None)


def _rows(handle: object) -> Iterator[Reading]:
    if rows := _get("RemappedRows", handle):
        counts = (Measure.ROWS_REMAPPED_CORRECTED, Measure.ROWS_REMAPPED_UNCORRECTED)
        yield from zip((*counts, Measure.REMAP_PENDING, Measure.REMAP_FAILED), rows, strict=True)


def _throttling(handle: object) -> Iterator[Reading]:
    reasons = _get("CurrentClocksEventReasons", handle)
    if reasons is None:  # Older drivers have another name for the function.
        reasons = _get("CurrentClocksThrottleReasons", handle)
    if reasons is not None:
        yield from ((name, int(bool(reasons & bits))) for name, bits in _THROTTLE_BITS.items())
        is_braked = bool(reasons & pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown)
        is_hot = reasons & pynvml.nvmlClocksEventReasonHwThermalSlowdown
        # The power brake sets the general flag too.
        has_other_cause = reasons & pynvml.nvmlClocksEventReasonHwSlowdown and not is_braked
        yield Measure.POWER_BRAKED, int(is_braked)
        yield Measure.HARDWARE_SLOWED, int(bool(is_hot or has_other_cause))
    for policy, name in enumerate((Measure.POWER_THROTTLED_FOR, Measure.HEAT_THROTTLED_FOR)):
        if violation := _get("ViolationStatus", handle, policy):
            yield name, violation.violationTime / 1e9


def _field_values(handle: object, links: int) -> Iterator[Reading]:
    asked = _FIELDS | _LINK_FIELDS if links else _FIELDS
    for name, value in zip(asked, _fields(handle, list(asked.values())), strict=False):
        if value is None:
            continue
        if name is Measure.RESET_WANTED:
            yield from ((name, int(value in _RESETS)), (Measure.RECOVERY_WANTED, int(bool(value))))
            yield Measure.REBOOT_WANTED, int(value in _REBOOTS)
        elif name in (Measure.LINK_SENT, Measure.LINK_RECEIVED):
            yield name, value * 1024
        elif name in _NANOSECONDS:
            yield name, value / 1e9
        elif value or name is not Measure.MEMORY_TEMPERATURE:  # A GPU with no such sensor says 0.
            yield name, value


def _get_field_values(handle: object, asked: Sequence[tuple[int, int]]) -> object:
    request = b"".join(starmap(_ASKED_FIELD.pack, asked))
    fields = (pynvml.c_nvmlFieldValue_t * len(asked)).from_buffer_copy(request)
    function = getattr(pynvml.nvmlLib, "nvmlDeviceGetFieldValues", None)
    if code := function(handle, len(asked), fields) if function else pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
        raise pynvml.NVMLError(code)
    return fields


def _fields(handle: object, asked: Sequence[tuple[int, int]]) -> list[float | None]:
    fields = optional(_get_field_values, handle, asked) or b""
    return [
        struct.unpack_from(_VALUE_TYPES[kind], value)[0]
        if status == pynvml.NVML_SUCCESS and kind < len(_VALUE_TYPES)
        else None
        for kind, status, value in _FIELD.iter_unpack(fields)
    ]
