"""The `gpuyard_gpu_*` metrics, which have the same names for every vendor and are in base units.

The metric list in the docs is generated from `GPU_METRICS`.
"""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from gpuyard.domain.gpu import MIB
from gpuyard.domain.metric_families import LabelledValue, counter, gauge
from gpuyard.domain.telemetry import GpuReport, Measure
from gpuyard.kubeletplugin.metrics.definition import GpuMetric, GpuSnapshot, pod_shares
from gpuyard.kubeletplugin.metrics.partitions import PARTITION_METRICS


def gpu_metrics(snapshots: Sequence[GpuSnapshot]) -> Iterator[Metric]:
    labelled = [(snapshot, _gpu_labels(snapshot.report)) for snapshot in snapshots]
    for metric in GPU_METRICS:
        values = [
            (gpu_labels | labels, value)
            for snapshot, gpu_labels in labelled
            for labels, value in metric.read(snapshot)
        ]
        make_family = counter if metric.name.endswith("_total") else gauge
        yield make_family(metric.name, metric.documentation, values)


def _gpu_labels(report: GpuReport) -> dict[str, str]:
    gpu = report.gpu
    return _known(node=report.node, slot=gpu.address, vendor=gpu.vendor, uuid=gpu.uuid, serial=gpu.serial)


def _known(**labels: str | None) -> dict[str, str]:
    return {name: value for name, value in labels.items() if value}


def _info(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
    gpu = snapshot.report.gpu
    labels = _known(
        model=gpu.product_name,
        type=gpu.type,
        chassis_serial=gpu.chassis_serial,
        driver_version=gpu.driver_version,
    )
    yield labels, 1


def _healthy(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
    if snapshot.fault_kinds is not None:
        yield {}, int(not snapshot.fault_kinds)


def _faults(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
    for kind in snapshot.fault_kinds or ():
        yield {"kind": str(kind)}, 1


def _xid_counts(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
    for xid, count in snapshot.xid_counts.items():
        yield {"xid": str(xid)}, count


def _containers(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
    # A container is in the report once for each of the GPU's devices that it has.
    distinct = {(c.namespace, c.pod, c.container, c.pod_uid) for c in snapshot.report.containers}
    for namespace, pod, container, uid in distinct:
        yield _known(namespace=namespace, pod=pod, container=container, pod_uid=uid), 1


def _sample_age(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
    if snapshot.sample_age is not None:
        yield {}, round(snapshot.sample_age, 3)


def _total_memory(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
    if snapshot.report.gpu.memory_mib:
        yield {}, snapshot.report.gpu.memory_mib * MIB


def _measured(name: str, documentation: str, measure: Measure) -> GpuMetric:
    """Describe a metric that has one measurement of the GPU."""

    def read(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
        values = snapshot.report.sample.values
        if measure in values:
            yield {}, values[measure]

    return GpuMetric(name, documentation, read)


def _measured_by(name: str, documentation: str, label: str, **measures: Measure) -> GpuMetric:
    """Describe a metric that has one measurement for each value of `label`."""

    def read(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
        values = snapshot.report.sample.values
        for label_value, measure in measures.items():
            if measure in values:
                yield {label: label_value}, values[measure]

    return GpuMetric(name, documentation, read, {label: list(measures)})


GPU_METRICS = (
    GpuMetric(
        "gpuyard_gpu_info",
        "Always 1. The labels describe the GPU.",
        _info,
        dict.fromkeys(("model", "type", "chassis_serial", "driver_version"), ()),
    ),
    GpuMetric("gpuyard_gpu_healthy", "0 while the GPU has any fault, otherwise 1.", _healthy),
    GpuMetric("gpuyard_gpu_fault", "1 for each kind of fault that the GPU has.", _faults, {"kind": ()}),
    GpuMetric(
        "gpuyard_gpu_warning",
        "1 for each kind of warning that the GPU has.",
        lambda snapshot: [({"kind": kind}, 1) for kind in sorted(snapshot.warning_kinds)],
        {"kind": ()},
    ),
    GpuMetric(
        "gpuyard_gpu_cordoned",
        "1 while a GPUCordon covers the GPU, otherwise 0.",
        lambda snapshot: [({}, int(snapshot.cordoned))],
    ),
    GpuMetric(
        "gpuyard_gpu_xid_errors_total", "Xid errors that the driver has reported.", _xid_counts, {"xid": ()}
    ),
    GpuMetric(
        "gpuyard_gpu_pods",
        "The number of pods that use the GPU.",
        lambda snapshot: [({}, snapshot.pod_count)],
    ),
    GpuMetric(
        "gpuyard_gpu_holder_info",
        "1 for each container that uses the GPU. Only an authorized scrape has it.",
        _containers,
        dict.fromkeys(("namespace", "pod", "container", "pod_uid"), ()),
    ),
    GpuMetric(
        "gpuyard_gpu_holder_share_ratio",
        "1 divided equally among the pods that use the GPU. Only an authorized scrape has it.",
        lambda snapshot: pod_shares(snapshot.report.containers),
        dict.fromkeys(("namespace", "pod"), ()),
    ),
    GpuMetric("gpuyard_gpu_sample_age_seconds", "The time since the GPU last responded.", _sample_age),
    GpuMetric("gpuyard_gpu_memory_total_bytes", "The size of the GPU's memory.", _total_memory),
    _measured(
        "gpuyard_gpu_utilization_ratio", "The share of time in which the GPU ran any work.", Measure.BUSY
    ),
    _measured_by(
        "gpuyard_gpu_engine_utilization_ratio",
        "The share of time in which each other engine of the GPU was busy.",
        "engine",
        memory=Measure.MEMORY_BUSY,
        encoder=Measure.ENCODER_BUSY,
        decoder=Measure.DECODER_BUSY,
    ),
    _measured("gpuyard_gpu_memory_used_bytes", "GPU memory that is allocated.", Measure.MEMORY_USED),
    _measured("gpuyard_gpu_memory_free_bytes", "GPU memory that can be allocated.", Measure.MEMORY_FREE),
    _measured_by(
        "gpuyard_gpu_temperature_celsius",
        "The GPU's temperature.",
        "sensor",
        core=Measure.CORE_TEMPERATURE,
        memory=Measure.MEMORY_TEMPERATURE,
    ),
    _measured("gpuyard_gpu_power_watts", "The power that the GPU draws.", Measure.POWER),
    _measured("gpuyard_gpu_power_limit_watts", "The power limit in effect.", Measure.POWER_LIMIT),
    _measured("gpuyard_gpu_energy_joules_total", "The energy that the GPU has used.", Measure.ENERGY),
    _measured_by(
        "gpuyard_gpu_clock_hertz",
        "The GPU's clock speed.",
        "domain",
        core=Measure.CORE_CLOCK,
        memory=Measure.MEMORY_CLOCK,
    ),
    _measured_by(
        "gpuyard_gpu_throttled",
        "1 while the GPU's clock is throttled, otherwise 0.",
        "reason",
        power=Measure.POWER_THROTTLED,
        heat=Measure.HEAT_THROTTLED,
        other=Measure.OTHERWISE_THROTTLED,
    ),
    _measured_by(
        "gpuyard_gpu_throttled_seconds_total",
        "The time for which the GPU's clock has been throttled.",
        "reason",
        power=Measure.POWER_THROTTLED_FOR,
        heat=Measure.HEAT_THROTTLED_FOR,
    ),
    _measured_by(
        "gpuyard_gpu_ecc_errors_total",
        "ECC errors since the GPU's last reset.",
        "type",
        correctable=Measure.ECC_CORRECTED,
        uncorrectable=Measure.ECC_UNCORRECTED,
    ),
    _measured_by(
        "gpuyard_gpu_ecc_lifetime_errors_total",
        "ECC errors over the GPU's life.",
        "type",
        correctable=Measure.ECC_CORRECTED_EVER,
        uncorrectable=Measure.ECC_UNCORRECTED_EVER,
    ),
    _measured_by(
        "gpuyard_gpu_remapped_rows_total",
        "Rows of memory that were remapped, by the type of error that caused it.",
        "type",
        correctable=Measure.ROWS_REMAPPED_CORRECTED,
        uncorrectable=Measure.ROWS_REMAPPED_UNCORRECTED,
    ),
    _measured(
        "gpuyard_gpu_row_remap_pending",
        "1 while a row of memory waits for a GPU reset to be remapped, otherwise 0.",
        Measure.REMAP_PENDING,
    ),
    _measured_by(
        "gpuyard_gpu_pcie_bytes_per_second",
        "PCIe throughput: the mean over 30 s with GPM, otherwise a sample of 20 ms in every 30 s.",
        "direction",
        transmit=Measure.PCIE_SENDING,
        receive=Measure.PCIE_RECEIVING,
    ),
    _measured("gpuyard_gpu_pcie_replays_total", "PCIe packets that were sent again.", Measure.PCIE_REPLAYS),
    _measured_by(
        "gpuyard_gpu_nvlink_bytes_total",
        "Data that has crossed the GPU's NVLinks.",
        "direction",
        transmit=Measure.LINK_SENT,
        receive=Measure.LINK_RECEIVED,
    ),
    _measured_by(
        "gpuyard_gpu_nvlink_errors_total",
        "Errors on the GPU's NVLinks.",
        "type",
        flit_crc=Measure.LINK_FLIT_ERRORS,
        data_crc=Measure.LINK_DATA_ERRORS,
        replay=Measure.LINK_REPLAYS,
        recovery=Measure.LINK_RECOVERIES,
    ),
    _measured(
        "gpuyard_gpu_xids_watched",
        "0 if the driver does not let the agent listen for Xid errors, otherwise 1.",
        Measure.XIDS_WATCHED,
    ),
    *PARTITION_METRICS,
)
