"""NVIDIA GPU metrics under the names, units and labels of NVIDIA's DCGM Exporter."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import Metric

from gpuyard.domain.gpu import MIB
from gpuyard.domain.metric_families import counter, gauge
from gpuyard.domain.telemetry import GpuContainer, GpuReport, Measure
from gpuyard.vendors.nvidia.profile.upstream import DRIVER
from gpuyard.vendors.nvidia.profile.xids import meaning

# Each row has a DCGM field, its unit, the factor from the base unit to that unit, and its measurement.
_GAUGES = (
    ("DEV_SM_CLOCK", "MHz", 1e-6, Measure.CORE_CLOCK),
    ("DEV_MEM_CLOCK", "MHz", 1e-6, Measure.MEMORY_CLOCK),
    ("DEV_GPU_TEMP", "Celsius", 1, Measure.CORE_TEMPERATURE),
    ("DEV_MEMORY_TEMP", "Celsius", 1, Measure.MEMORY_TEMPERATURE),
    ("DEV_POWER_USAGE", "watts", 1, Measure.POWER),
    ("DEV_GPU_UTIL", "percent", 100, Measure.BUSY),
    ("DEV_MEM_COPY_UTIL", "percent", 100, Measure.MEMORY_BUSY),
    ("DEV_ENC_UTIL", "percent", 100, Measure.ENCODER_BUSY),
    ("DEV_DEC_UTIL", "percent", 100, Measure.DECODER_BUSY),
    ("DEV_FB_FREE", "MiB", 1 / MIB, Measure.MEMORY_FREE),
    ("DEV_FB_USED", "MiB", 1 / MIB, Measure.MEMORY_USED),
    ("DEV_FB_RESERVED", "MiB", 1 / MIB, Measure.MEMORY_RESERVED),
    ("DEV_ROW_REMAP_FAILURE", "0 or 1", 1, Measure.REMAP_FAILED),
    ("PROF_PCIE_TX_BYTES", "bytes a second", 1, Measure.PCIE_SENDING),
    ("PROF_PCIE_RX_BYTES", "bytes a second", 1, Measure.PCIE_RECEIVING),
    ("PROF_NVLINK_TX_BYTES", "bytes a second", 1, Measure.LINK_SENDING),
    ("PROF_NVLINK_RX_BYTES", "bytes a second", 1, Measure.LINK_RECEIVING),
    ("PROF_GR_ENGINE_ACTIVE", "0 to 1", 1, Measure.ENGINE_ACTIVE),
    ("PROF_SM_ACTIVE", "0 to 1", 1, Measure.SM_ACTIVE),
    ("PROF_SM_OCCUPANCY", "0 to 1", 1, Measure.SM_OCCUPANCY),
    ("PROF_PIPE_TENSOR_ACTIVE", "0 to 1", 1, Measure.TENSOR_ACTIVE),
    ("PROF_DRAM_ACTIVE", "0 to 1", 1, Measure.DRAM_ACTIVE),
    ("PROF_PIPE_FP64_ACTIVE", "0 to 1", 1, Measure.FP64_ACTIVE),
    ("PROF_PIPE_FP32_ACTIVE", "0 to 1", 1, Measure.FP32_ACTIVE),
    ("PROF_PIPE_FP16_ACTIVE", "0 to 1", 1, Measure.FP16_ACTIVE),
)
_COUNTERS = (
    ("DEV_TOTAL_ENERGY_CONSUMPTION", "millijoules", 1e3, Measure.ENERGY),
    ("DEV_PCIE_REPLAY_COUNTER", "retries", 1, Measure.PCIE_REPLAYS),
    ("DEV_CORRECTABLE_REMAPPED_ROWS", "rows", 1, Measure.ROWS_REMAPPED_CORRECTED),
    ("DEV_UNCORRECTABLE_REMAPPED_ROWS", "rows", 1, Measure.ROWS_REMAPPED_UNCORRECTED),
    ("DEV_ECC_SBE_VOL_TOTAL", "errors", 1, Measure.ECC_CORRECTED),
    ("DEV_ECC_DBE_VOL_TOTAL", "errors", 1, Measure.ECC_UNCORRECTED),
    ("DEV_ECC_SBE_AGG_TOTAL", "errors", 1, Measure.ECC_CORRECTED_EVER),
    ("DEV_ECC_DBE_AGG_TOTAL", "errors", 1, Measure.ECC_UNCORRECTED_EVER),
    ("DEV_POWER_VIOLATION", "nanoseconds", 1e9, Measure.POWER_THROTTLED_FOR),
    ("DEV_THERMAL_VIOLATION", "nanoseconds", 1e9, Measure.HEAT_THROTTLED_FOR),
    ("DEV_RETIRED_SBE", "pages", 1, Measure.PAGES_RETIRED_CORRECTED),
    ("DEV_RETIRED_DBE", "pages", 1, Measure.PAGES_RETIRED_UNCORRECTED),
    ("DEV_RETIRED_PENDING", "0 or 1", 1, Measure.RETIREMENT_PENDING),
    ("DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", "errors", 1, Measure.LINK_FLIT_ERRORS),
    ("DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL", "errors", 1, Measure.LINK_DATA_ERRORS),
    ("DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL", "errors", 1, Measure.LINK_REPLAYS),
    ("DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL", "errors", 1, Measure.LINK_RECOVERIES),
)
# An instance that does not report these must not show the whole GPU's.
_NOT_INHERITED = {
    measure for field, *_, measure in _GAUGES if re.search("_FB_|_UTIL$|_ACTIVE$|_SM_OCC", field)
}


class _Entity(NamedTuple):
    """What DCGM Exporter has one series of each field for: a whole GPU, or a MIG GPU instance."""

    labels: dict[str, str]
    values: Mapping[str, float]
    last_xid: int | None


def collect(reports: Sequence[GpuReport]) -> Iterator[Metric]:
    entities = [entity for report in reports for entity in _entities(report)]
    for make_family, fields in ((gauge, _GAUGES), (counter, _COUNTERS)):
        for field, unit, factor, measure in fields:
            digits = (
                6 if factor == 1 else 3
            )  # A ratio needs more of them, and a product has only noise there.
            series = [
                (labels, round(values[measure] * factor, digits))
                for labels, values, _ in entities
                if measure in values
            ]
            yield make_family(f"DCGM_FI_{field}", f"The DCGM field {field} ({unit}).", series)

    link_rates = []
    last_xids = []
    for labels, values, last_xid in entities:
        if Measure.LINK_THROUGHPUT in values:
            link_rates.append((labels, values[Measure.LINK_THROUGHPUT] // (1000 * 1024)))
        xid = last_xid or 0
        if xid or values.get(Measure.XIDS_WATCHED):
            message = meaning(xid) if xid else "No Error"
            last_xids.append((labels | {"err_code": str(xid), "err_msg": message}, xid))
    # DCGM publishes a rate under this name, although DCGM Exporter declares it a counter.
    yield counter(
        "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", "NVLink throughput, in thousands of KiB a second.", link_rates
    )
    yield gauge("DCGM_FI_DEV_XID_ERRORS", "The number of the GPU's last Xid error, or 0.", last_xids)


def _entities(report: GpuReport) -> Iterator[_Entity]:
    """DCGM Exporter lists a GPU's instances in its place, and repeats the GPU's own fields for each."""
    labels = _gpu_labels(report)
    if not report.partitions:
        pod = _pod_labels(report.node, report.containers, "")
        yield _Entity(labels | pod, report.sample.values, report.last_xid)
        return
    of_gpu = {name: value for name, value in report.sample.values.items() if name not in _NOT_INHERITED}
    for partition in report.partitions:
        instance = {"GPU_I_PROFILE": partition.profile, "GPU_I_ID": str(partition.id)}
        pod = _pod_labels(report.node, partition.containers, partition.profile)
        yield _Entity(labels | instance | pod, {**of_gpu, **partition.values}, partition.last_xid)


def _gpu_labels(report: GpuReport) -> dict[str, str]:
    gpu = report.gpu
    index = report.sample.details.get("index")
    labels = {
        "gpu": index,
        "UUID": gpu.uuid,
        "pci_bus_id": gpu.address.upper().zfill(16),
        # DCGM Exporter builds this from the index, though the device node is named after the minor.
        "device": None if index is None else f"nvidia{index}",
        "modelName": gpu.product_name,
        # DCGM Exporter has had both spellings.
        "Hostname": report.node,
        "hostname": report.node,
        "DCGM_FI_DRIVER_VERSION": gpu.driver_version,
    }
    return {name: value for name, value in labels.items() if value}


def _pod_labels(node: str, containers: Sequence[GpuContainer], mig_profile: str) -> dict[str, str]:
    # What is shared gets no pod labels, because one series for each pod would count its load several times.
    if len({(container.namespace, container.pod) for container in containers}) != 1:
        return {}
    container = containers[0]
    labels = {name: getattr(container, name) for name in ("namespace", "pod", "container", "pod_uid")}
    if container.resource == DRIVER:
        labels |= {
            "dra_claim_name": container.claim,
            "dra_claim_namespace": container.namespace,
            "dra_driver_name": DRIVER,
            "dra_pool_name": node,
            "dra_device_name": container.device,
            "dra_mig_profile": mig_profile,
            "dra_mig_device_uuid": container.partition_uuid,
        }
    return {name: value for name, value in labels.items() if value}
