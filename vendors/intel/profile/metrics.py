"""The names and labels of Intel's XPU Manager, version 2."""

from collections.abc import Iterator

from gpuyard.api.health import FaultKind
from gpuyard.domain.gpu import MIB
from gpuyard.domain.telemetry import Family, GpuReport, Measure, Series

_INFO = Family("hw_gpu_info", "gauge", "Always 1.")
_STATUS = Family("hw_status", "gauge", "1 for the state that a part is in.")
_MEMORY = Family("hw_memory_size_bytes", "gauge", "The card's own memory.")
_MEMORY_SHARE = Family("hw_memory_utilization_ratio", "gauge", "The share of that memory which is allocated.")
_TEMPERATURE = Family("hw_temperature_celsius", "gauge", "Temperature.")

_CARD, _CORE = {"hw_sensor_location": "card"}, {"hw_frequency_domain": "gpu"}
_DEVICE = {"hw_memory_location": "device"}
_MEASURED = (
    (
        Family("hw_gpu_utilization_ratio", "gauge", "The share of time in which the card ran any work."),
        Measure.BUSY,
        {"hw_gpu_task": "all"},
    ),
    (Family("hw_memory_usage_bytes", "gauge", "Memory that is allocated."), Measure.MEMORY_USED, _DEVICE),
    (_TEMPERATURE, Measure.CORE_TEMPERATURE, {"hw_sensor_location": "gpu", "statistic": "max"}),
    (_TEMPERATURE, Measure.MEMORY_TEMPERATURE, {"hw_sensor_location": "memory", "statistic": "max"}),
    (Family("hw_power_watts", "gauge", "Power drawn."), Measure.POWER, _CARD),
    (Family("hw_power_limit_watts", "gauge", "The limit in effect."), Measure.POWER_LIMIT, _CARD),
    (Family("hw_energy_joules_total", "counter", "Energy used."), Measure.ENERGY, _CARD),
    (Family("hw_frequency_hertz", "gauge", "The clock."), Measure.CORE_CLOCK, _CORE | {"aggregation": "avg"}),
    (
        Family("hw_frequency_request_hertz", "gauge", "The clock asked for."),
        Measure.CORE_CLOCK_REQUESTED,
        _CORE,
    ),
    (
        Family("hw_frequency_limit_hertz", "gauge", "The highest clock allowed."),
        Measure.CORE_CLOCK_LIMIT,
        _CORE | {"hw_limit_type": "max"},
    ),
)
_HEAT = (
    (FaultKind.CORE_TEMPERATURE, Measure.CORE_TEMPERATURE, "gpu"),
    (FaultKind.MEMORY_TEMPERATURE, Measure.MEMORY_TEMPERATURE, "memory"),
)


def series(report: GpuReport) -> Iterator[Series]:
    gpu, values, kinds = report.gpu, report.sample.values, {fault.kind for fault in report.faults}
    if not gpu.on_bus:
        return
    # XPU Manager's ID is Level Zero's, which the kernel does not give.
    labels = {
        "hw_id": gpu.address,
        "hw_name": gpu.product_name or "",
        "pci_bdf": gpu.address,
        "node": report.node,
    }
    info = {
        "pci_vendor_id": f"{gpu.pci.vendor_id:04x}",
        "pci_device_id": gpu.pci.device_id and f"{gpu.pci.device_id:04x}",
        "hw_model": gpu.product_name,
        "hw_serial_number": gpu.serial,
        "hw_vendor": "Intel(R) Corporation",
        "hw_gpu_type": {True: "integrated", False: "discrete", None: None}[gpu.integrated],
        "hw_firmware_version": gpu.firmware.get("gsc"),
    }
    yield _INFO, labels | {name: value for name, value in info.items() if value}, 1
    if gpu.memory_mib:
        yield _MEMORY, labels | _DEVICE, gpu.memory_mib * MIB
    if used := values.get(Measure.MEMORY_USED):
        yield _MEMORY_SHARE, labels | _DEVICE, used / (used + values[Measure.MEMORY_FREE])
    yield from ((family, labels | more, values[name]) for family, name, more in _MEASURED if name in values)
    for kind, place in ((kind, place) for kind, name, place in _HEAT if name in values):
        for state, holds in (("ok", kind not in kinds), ("critical", kind in kinds)):
            part = {"hw_type": "temperature", "hw_sensor_location": place, "hw_state": state}
            yield _STATUS, labels | part, int(holds)
