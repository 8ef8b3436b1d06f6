"""Intel GPU metrics under the names and labels of Intel's XPU Manager, version 2."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from gpuyard.api.health import FaultKind
from gpuyard.domain.gpu import MIB
from gpuyard.domain.metric_families import LabelledValue, counter, gauge
from gpuyard.domain.telemetry import GpuReport, Measure

_WHOLE_CARD = {"hw_sensor_location": "card"}
_CORE_CLOCK = {"hw_frequency_domain": "gpu"}
_DEVICE_MEMORY = {"hw_memory_location": "device"}
_TEMPERATURE_SENSORS = (
    ("gpu", Measure.CORE_TEMPERATURE, FaultKind.CORE_TEMPERATURE),
    ("memory", Measure.MEMORY_TEMPERATURE, FaultKind.MEMORY_TEMPERATURE),
)
# Each row has a gauge's name, its help text, its measurement, and its labels besides the GPU's.
_GAUGES = (
    (
        "hw_gpu_utilization_ratio",
        "The share of time in which the GPU ran any work.",
        Measure.BUSY,
        {"hw_gpu_task": "all"},
    ),
    ("hw_memory_usage_bytes", "GPU memory that is allocated.", Measure.MEMORY_USED, _DEVICE_MEMORY),
    ("hw_power_watts", "The power that the card draws.", Measure.POWER, _WHOLE_CARD),
    ("hw_power_limit_watts", "The power limit in effect.", Measure.POWER_LIMIT, _WHOLE_CARD),
    (
        "hw_frequency_hertz",
        "The GPU's clock speed.",
        Measure.CORE_CLOCK,
        _CORE_CLOCK | {"aggregation": "avg"},
    ),
    ("hw_frequency_request_hertz", "The requested clock speed.", Measure.CORE_CLOCK_REQUESTED, _CORE_CLOCK),
    (
        "hw_frequency_limit_hertz",
        "The highest clock speed allowed.",
        Measure.CORE_CLOCK_LIMIT,
        _CORE_CLOCK | {"hw_limit_type": "max"},
    ),
)


def collect(reports: Sequence[GpuReport]) -> Iterator[Metric]:
    present = [report for report in reports if report.gpu.on_bus]
    yield gauge("hw_gpu_info", "Always 1. The labels describe the GPU.", map(_info, present))
    yield gauge("hw_memory_size_bytes", "The size of the GPU's memory.", _memory_sizes(present))
    yield gauge(
        "hw_memory_utilization_ratio", "The share of GPU memory that is allocated.", _memory_ratios(present)
    )
    for name, documentation, measure, labels in _GAUGES:
        yield gauge(name, documentation, _measurements(present, measure, labels))
    energy = _measurements(present, Measure.ENERGY, _WHOLE_CARD)
    yield counter("hw_energy_joules_total", "The energy that the card has used.", energy)
    yield gauge("hw_temperature_celsius", "The GPU's temperature.", _temperatures(present))
    yield gauge("hw_status", "1 for the state that a sensor is in, otherwise 0.", _sensor_states(present))


def _labels(report: GpuReport) -> dict[str, str]:
    gpu = report.gpu
    # XPU Manager takes `hw_id` from Level Zero. The kernel does not give that ID, so the address stands in.
    return {
        "hw_id": gpu.address,
        "hw_name": gpu.product_name or "",
        "pci_bdf": gpu.address,
        "node": report.node,
    }


def _info(report: GpuReport) -> LabelledValue:
    gpu = report.gpu
    facts = {
        "pci_vendor_id": f"{gpu.pci.vendor_id:04x}",
        "pci_device_id": f"{gpu.pci.device_id:04x}" if gpu.pci.device_id else None,
        "hw_model": gpu.product_name,
        "hw_serial_number": gpu.serial,
        "hw_vendor": "Intel(R) Corporation",
        "hw_gpu_type": {True: "integrated", False: "discrete", None: None}[gpu.integrated],
        "hw_firmware_version": gpu.firmware.get("gsc"),
    }
    return _labels(report) | {name: value for name, value in facts.items() if value}, 1


def _measurements(
    reports: Sequence[GpuReport], measure: Measure, labels: dict[str, str]
) -> Iterator[LabelledValue]:
    for report in reports:
        if measure in report.sample.values:
            yield _labels(report) | labels, report.sample.values[measure]


def _memory_sizes(reports: Sequence[GpuReport]) -> Iterator[LabelledValue]:
    for report in reports:
        if report.gpu.memory_mib:
            yield _labels(report) | _DEVICE_MEMORY, report.gpu.memory_mib * MIB


def _memory_ratios(reports: Sequence[GpuReport]) -> Iterator[LabelledValue]:
    for report in reports:
        used = report.sample.values.get(Measure.MEMORY_USED)
        if used:
            yield _labels(report) | _DEVICE_MEMORY, used / (used + report.sample.values[Measure.MEMORY_FREE])


def _temperatures(reports: Sequence[GpuReport]) -> Iterator[LabelledValue]:
    for location, measure, _ in _TEMPERATURE_SENSORS:
        yield from _measurements(reports, measure, {"hw_sensor_location": location, "statistic": "max"})


def _sensor_states(reports: Sequence[GpuReport]) -> Iterator[LabelledValue]:
    for report in reports:
        for location, measure, fault_kind in _TEMPERATURE_SENSORS:
            if measure in report.sample.values:
                is_critical = any(fault.kind is fault_kind for fault in report.faults)
                labels = _labels(report) | {"hw_type": "temperature", "hw_sensor_location": location}
                yield labels | {"hw_state": "ok"}, int(not is_critical)
                yield labels | {"hw_state": "critical"}, int(is_critical)
