"""`gpuyard_gpu_*`: the same metrics for every vendor, in base units."""

from collections.abc import Iterator, Mapping

from gpuyard.domain.gpu import MIB, UnavailableReason
from gpuyard.domain.telemetry import Family, GpuReport, Measure, Series
from gpuyard.kubeletplugin.state import NodeState


def _gauge(name: str, help: str) -> Family:
    return Family(f"gpuyard_gpu_{name}", "gauge", help)


def _counter(name: str, help: str) -> Family:
    return Family(f"gpuyard_gpu_{name}_total", "counter", help)


INFO = _gauge("info", "Always 1.")
HEALTHY = _gauge("healthy", "0 while it has any fault, and else 1.")
FAULT = _gauge("fault", "1 for each kind of fault that it has.")
CORDONED = _gauge("cordoned", "1 while a GPUCordon covers it, and else 0.")
XIDS = _counter("xid_errors", "Xids, by number.")
MEMORY = _gauge("memory_total_bytes", "Its own memory.")
PODS = _gauge("pods", "How many pods have it.")
HOLDER = _gauge("holder_info", "1 for each container that has it, in an authorized scrape.")
SHARE = _gauge(
    "holder_share_ratio", "1 divided equally among the pods that have it, in an authorized scrape."
)
AGE = _gauge("sample_age_seconds", "Since it last answered.")

DERIVED = {
    INFO: ("model", "type", "chassis_serial", "driver_version"),
    HEALTHY: (),
    FAULT: ("kind",),
    CORDONED: (),
    XIDS: ("xid",),
    PODS: (),
    HOLDER: ("namespace", "pod", "container", "pod_uid"),
    SHARE: ("namespace", "pod"),
    AGE: (),
    MEMORY: (),
}
"""With the labels that each has besides the GPU's."""

_BY = Mapping[str, Measure]
# Each family has one measure, or a label and a measure for each of its values.
MEASURED: Mapping[Family, Measure | tuple[str, _BY]] = {
    _gauge("utilization_ratio", "The share of time in which it ran any work."): Measure.BUSY,
    _gauge("engine_utilization_ratio", "The same for other parts."): (
        "engine",
        {"memory": Measure.MEMORY_BUSY, "encoder": Measure.ENCODER_BUSY, "decoder": Measure.DECODER_BUSY},
    ),
    _gauge("memory_used_bytes", "Memory that is allocated."): Measure.MEMORY_USED,
    _gauge("memory_free_bytes", "Memory that can be allocated."): Measure.MEMORY_FREE,
    _gauge("temperature_celsius", "Temperature."): (
        "sensor",
        {"core": Measure.CORE_TEMPERATURE, "memory": Measure.MEMORY_TEMPERATURE},
    ),
    _gauge("power_watts", "Power drawn."): Measure.POWER,
    _gauge("power_limit_watts", "The limit in effect."): Measure.POWER_LIMIT,
    _counter("energy_joules", "Energy used."): Measure.ENERGY,
    _gauge("clock_hertz", "Clock speed."): (
        "domain",
        {"core": Measure.CORE_CLOCK, "memory": Measure.MEMORY_CLOCK},
    ),
    _gauge("throttled", "1 while its clock is held down, and else 0."): (
        "reason",
        {
            "power": Measure.POWER_THROTTLED,
            "heat": Measure.HEAT_THROTTLED,
            "other": Measure.OTHERWISE_THROTTLED,
        },
    ),
    _counter("throttled_seconds", "Time for which it was."): (
        "reason",
        {"power": Measure.POWER_THROTTLED_FOR, "heat": Measure.HEAT_THROTTLED_FOR},
    ),
    _counter("ecc_errors", "ECC errors since its last reset."): (
        "type",
        {"correctable": Measure.ECC_CORRECTED, "uncorrectable": Measure.ECC_UNCORRECTED},
    ),
    _counter("ecc_lifetime_errors", "ECC errors over its life."): (
        "type",
        {"correctable": Measure.ECC_CORRECTED_EVER, "uncorrectable": Measure.ECC_UNCORRECTED_EVER},
    ),
    _counter("remapped_rows", "Rows of memory that were replaced, by the errors that caused it."): (
        "type",
        {"correctable": Measure.ROWS_REMAPPED_CORRECTED, "uncorrectable": Measure.ROWS_REMAPPED_UNCORRECTED},
    ),
    _gauge("row_remap_pending", "1 while a row waits for a reset to be replaced."): Measure.REMAP_PENDING,
    _gauge("pcie_bytes_per_second", "PCIe traffic, over 20 ms in every 30 s."): (
        "direction",
        {"transmit": Measure.PCIE_SENDING, "receive": Measure.PCIE_RECEIVING},
    ),
    _counter("pcie_replays", "PCIe packets that were sent again."): Measure.PCIE_REPLAYS,
    _counter("nvlink_bytes", "Data over all its NVLinks."): (
        "direction",
        {"transmit": Measure.LINK_SENT, "receive": Measure.LINK_RECEIVED},
    ),
    _counter("nvlink_errors", "Errors on all its NVLinks."): (
        "type",
        {
            "flit_crc": Measure.LINK_FLIT_ERRORS,
            "data_crc": Measure.LINK_DATA_ERRORS,
            "replay": Measure.LINK_REPLAYS,
            "recovery": Measure.LINK_RECOVERIES,
        },
    ),
    _gauge("xids_watched", "0 if its driver does not let the agent listen for Xids."): Measure.XIDS_WATCHED,
}


def series(
    report: GpuReport, state: NodeState, xids: Mapping[int, int], age: float | None, pod_count: int
) -> Iterator[Series]:
    gpu, values = report.gpu, report.sample.values
    labels = _known(node=report.node, slot=gpu.address, vendor=gpu.vendor, uuid=gpu.uuid, serial=gpu.serial)
    more = _known(
        model=gpu.product_name, chassis_serial=gpu.chassis_serial, driver_version=gpu.driver_version
    )
    yield INFO, labels | more | {"type": gpu.type}, 1
    # A card that the policy filters out may well have no driver.
    if state.allows(gpu) or not (gpu.problem and gpu.problem.kind is UnavailableReason.NO_DRIVER):
        yield HEALTHY, labels, int(not (ailments := state.health_problems(gpu)))
        yield from ((FAULT, labels | {"kind": str(kind)}, 1) for kind in ailments)
    yield CORDONED, labels, int(bool(state.cordons_on(gpu)))
    yield from ((XIDS, labels | {"xid": str(xid)}, count) for xid, count in xids.items())
    if gpu.memory_mib:
        yield MEMORY, labels, gpu.memory_mib * MIB
    if age is not None:
        yield AGE, labels, round(age, 3)
    for family, source in MEASURED.items():
        if isinstance(source, tuple):
            label, parts = source
            yield from (
                (family, labels | {label: p}, values[name]) for p, name in parts.items() if name in values
            )
        elif source in values:
            yield family, labels, values[source]
    yield PODS, labels, pod_count
    for namespace, pod, container, uid in {
        (t.namespace, t.pod, t.container, t.pod_uid) for t in report.containers
    }:
        yield HOLDER, labels | _known(namespace=namespace, pod=pod, container=container, pod_uid=uid), 1
    for namespace, pod in (pods := {(tenant.namespace, tenant.pod) for tenant in report.containers}):
        yield SHARE, labels | {"namespace": namespace, "pod": pod}, 1 / len(pods)


def _known(**labels: str | None) -> dict[str, str]:
    return {name: value for name, value in labels.items() if value}
