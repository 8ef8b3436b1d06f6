"""The names, units and labels of NVIDIA's DCGM Exporter."""

from collections.abc import Iterator
from typing import Literal

from gpuyard.domain.gpu import MIB
from gpuyard.domain.telemetry import Family, GpuReport, Measure, Series
from gpuyard.vendors.nvidia.profile.upstream import DRIVER
from gpuyard.vendors.nvidia.profile.xids import meaning

# Each with its unit, the factor to that, and its measure.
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
_KINDS: tuple[Literal["gauge", "counter"], ...] = ("gauge", "counter")
_FAMILIES = [
    (Family(f"DCGM_FI_{name}", kind, f"In {unit}."), factor, measure)
    for kind, table in zip(_KINDS, (_GAUGES, _COUNTERS), strict=True)
    for name, unit, factor, measure in table
]
# DCGM publishes a rate under this name, and the exporter types it a counter all the same.
_LINK_RATE = Family("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", "counter", "In thousands of KiB a second.")
_LAST_XID = Family("DCGM_FI_DEV_XID_ERRORS", "gauge", "The number of the last Xid, or 0.")


def series(report: GpuReport) -> Iterator[Series]:
    values, labels = report.sample.values, _labels(report)
    for family, factor, measure in _FAMILIES:
        if measure in values:
            yield family, labels, round(values[measure] * factor, 3)
    if Measure.LINK_THROUGHPUT in values:
        yield _LINK_RATE, labels, values[Measure.LINK_THROUGHPUT] // (1000 * 1024)
    if (xid := report.last_xid or 0) or values.get(Measure.XIDS_WATCHED):
        yield _LAST_XID, labels | {"err_code": str(xid), "err_msg": meaning(xid) if xid else "No Error"}, xid


def _labels(report: GpuReport) -> dict[str, str]:
    gpu, numbers = report.gpu, report.sample.details
    labels = {
        "gpu": numbers.get("index"),
        "UUID": gpu.uuid,
        "pci_bus_id": gpu.address.upper().zfill(16),
        # The exporter builds this from the index, though the device node is named after the minor.
        "device": f"nvidia{numbers['index']}" if "index" in numbers else None,
        "modelName": gpu.product_name,
        # The exporter has had both spellings.
        "Hostname": report.node,
        "hostname": report.node,
        "DCGM_FI_DRIVER_VERSION": gpu.driver_version,
    }
    # A series for each of several pods would count the GPU's load several times.
    if len({(tenant.namespace, tenant.pod) for tenant in report.containers}) == 1:
        tenant = report.containers[0]
        labels |= {name: getattr(tenant, name) for name in ("namespace", "pod", "container", "pod_uid")}
        if tenant.resource == DRIVER:
            labels |= {
                "dra_claim_name": tenant.claim,
                "dra_claim_namespace": tenant.namespace,
                "dra_driver_name": DRIVER,
                "dra_pool_name": report.node,
                "dra_device_name": tenant.device,
            }
    return {name: value for name, value in labels.items() if value}
