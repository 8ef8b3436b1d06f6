"""Reads a GPU's sensors and error counts from a capture, as the measures that NVML would give."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from gpuyard.domain.gpu import MIB
from gpuyard.domain.telemetry import Measure
from gpuyard.vendors.nvidia.hardware.capture.document import count_at, number_at, says, word_at
from gpuyard.vendors.nvidia.profile.temperatures import limits

_Reading = tuple[Measure, float | None]

_POWER = [
    f"{section}/{name}"
    for section in ("gpu_power_readings", "power_readings")
    for name in ("power_draw", "average_power_draw", "instant_power_draw")
]
# For each measure: the factor to its base unit, and then the paths at which drivers write it.
_NUMBERS: dict[Measure, tuple[float, *tuple[str, ...]]] = {
    Measure.CORE_TEMPERATURE: (1, "temperature/gpu_temp"),
    Measure.MEMORY_TEMPERATURE: (1, "temperature/memory_temp"),
    Measure.POWER: (1, *_POWER),
    Measure.CORE_CLOCK: (1e6, "clocks/sm_clock"),
    Measure.MEMORY_CLOCK: (1e6, "clocks/mem_clock"),
    Measure.BUSY: (0.01, "utilization/gpu_util"),
    Measure.MEMORY_BUSY: (0.01, "utilization/memory_util"),
    Measure.ENCODER_BUSY: (0.01, "utilization/encoder_util"),
    Measure.DECODER_BUSY: (0.01, "utilization/decoder_util"),
    Measure.MEMORY_USED: (MIB, "fb_memory_usage/used"),
    Measure.MEMORY_FREE: (MIB, "fb_memory_usage/free"),
    Measure.MEMORY_RESERVED: (MIB, "fb_memory_usage/reserved"),
    Measure.PCIE_REPLAYS: (1, "pci/replay_counter"),
    Measure.ROWS_REMAPPED_CORRECTED: (1, "remapped_rows/remapped_row_corr"),
    Measure.ROWS_REMAPPED_UNCORRECTED: (1, "remapped_rows/remapped_row_unc"),
    Measure.PAGES_RETIRED_CORRECTED: (1, "retired_pages/multiple_single_bit_retirement/retired_count"),
    Measure.PAGES_RETIRED_UNCORRECTED: (1, "retired_pages/double_bit_retirement/retired_count"),
}
_FLAGS = {
    Measure.REMAP_PENDING: ("remapped_rows/remapped_row_pending",),
    Measure.REMAP_FAILED: ("remapped_rows/remapped_row_failure",),
    Measure.RETIREMENT_PENDING: ("retired_pages/pending_retirement", "retired_pages/pending_blacklist"),
    Measure.SRAM_THRESHOLD_EXCEEDED: ("ecc_errors/aggregate/sram_threshold_exceeded",),
}
_RESET_FLAGS = ("gpu_reset_status/reset_required", "gpu_reset_status/drain_and_reset_recommended")
_YES_NO = {"yes": 1, "no": 0}
_REPAIR_FLAGS = ("ecc_errors/channel_repair_pending", "ecc_errors/tpc_repair_pending")
_TRUE_FALSE = {"true": 1, "false": 0}
_SUMMARIES = ("healthy", "unhealthy", "limited capacity")
# For each measure: its element under `fabric/health`, and the value of each word that it may have.
_FABRIC_HEALTH = {
    Measure.FABRIC_UNHEALTHY: ("summary", {word: int(word == "unhealthy") for word in _SUMMARIES}),
    Measure.FABRIC_LIMITED: ("summary", {word: int(word == "limited capacity") for word in _SUMMARIES}),
    Measure.FABRIC_BANDWIDTH_DEGRADED: ("bandwidth", {"full": 0, "degraded": 1}),
    Measure.FABRIC_ROUTE_RECOVERING: ("route_recovery_in_progress", _TRUE_FALSE),
    Measure.FABRIC_ROUTE_UNHEALTHY: ("route_unhealthy", _TRUE_FALSE),
    Measure.FABRIC_TIMEOUT_RECOVERING: ("access_timeout_recovery", _TRUE_FALSE),
}


def measures(gpu: Element) -> dict[str, float]:
    readings = (
        *_numbers(gpu),
        *_ecc(gpu),
        *_recovery(gpu),
        *_fabric_health(gpu),
        *_temperature_limits(gpu).items(),
    )
    return {name: value for name, value in readings if value is not None}


def _numbers(gpu: Element) -> Iterator[_Reading]:
    for name, (factor, *paths) in _NUMBERS.items():
        number = number_at(gpu, *paths)
        # A GPU with no sensor in its memory may say 0.
        if number is not None and (number or name is not Measure.MEMORY_TEMPERATURE):
            yield name, round(number * factor, 3)
    for name, flags in _FLAGS.items():
        yield name, _YES_NO.get(word_at(gpu, *flags))
    repairs = [_YES_NO[word] for path in _REPAIR_FLAGS if (word := word_at(gpu, path)) in _YES_NO]
    yield Measure.REPAIR_PENDING, max(repairs, default=None)


def _fabric_health(gpu: Element) -> Iterator[_Reading]:
    if (word_at(gpu, "fabric/state"), word_at(gpu, "fabric/status")) == ("completed", "success"):
        for name, (element, words) in _FABRIC_HEALTH.items():
            yield name, words.get(word_at(gpu, f"fabric/health/{element}"))


def _temperature_limits(gpu: Element) -> dict[Measure, float]:
    return limits(
        celsius=number_at(gpu, "temperature/gpu_temp"),
        margin=number_at(gpu, "temperature/gpu_temp_tlimit"),
        slowdown_margin=number_at(gpu, "temperature/gpu_temp_slow_tlimit_threshold"),
        slowdown=number_at(gpu, "temperature/gpu_temp_slow_threshold"),
        memory_maximum=number_at(gpu, "temperature/gpu_temp_max_mem_threshold"),
    )


def _ecc(gpu: Element) -> Iterator[_Reading]:
    for name, lifetime, old_name, kind in (
        (Measure.ECC_CORRECTED, "volatile", "single_bit", "correctable"),
        (Measure.ECC_UNCORRECTED, "volatile", "double_bit", "uncorrectable"),
        (Measure.ECC_CORRECTED_EVER, "aggregate", "single_bit", "correctable"),
        (Measure.ECC_UNCORRECTED_EVER, "aggregate", "double_bit", "uncorrectable"),
    ):
        # Before Turing there is a count for each unit and a total. Later GPUs count SRAM and DRAM apart.
        section = f"ecc_errors/{lifetime}"
        parts = gpu.findall(f"{section}/{old_name}/*") or [
            part for part in gpu.iterfind(f"{section}/*") if re.match(f"[sd]ram_{kind}", part.tag)
        ]
        counts = {part.tag: count for part in parts if (count := count_at(part, ".")) is not None}
        yield name, counts.get("total", sum(counts.values())) if counts else None


def _recovery(gpu: Element) -> Iterator[_Reading]:
    action = word_at(gpu, "gpu_recovery_action")
    flags = [word_at(gpu, path) for path in _RESET_FLAGS]
    reset = bool(re.search("reset|reboot", action)) or "yes" in flags or says(gpu, "gpu requires reset")
    if reset or action:
        yield Measure.RESET_WANTED, int(reset)
        yield Measure.REBOOT_WANTED, int("reboot" in action)
        yield Measure.RECOVERY_WANTED, int(reset or action != "none")
