"""Reads the activity counters of a GPU and of its MIG instances through NVML's GPM interface.

GPUs have GPM from Hopper on. Reading it takes no lock that DCGM or a profiler needs.
"""

import struct
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import pynvml

from gpuyard.domain.gpu import MIB
from gpuyard.domain.telemetry import Measure
from gpuyard.vendors.nvidia.hardware.nvml.child.queries import optional
from gpuyard.vendors.nvidia.profile.readings import GpuReading, MigInstance

Values = dict[Measure, float]

# These are percentages of whatever was sampled, which is the GPU or one GPU instance.
_ACTIVITY = {
    Measure.ENGINE_ACTIVE: pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    Measure.SM_ACTIVE: pynvml.NVML_GPM_METRIC_SM_UTIL,
    Measure.SM_OCCUPANCY: pynvml.NVML_GPM_METRIC_SM_OCCUPANCY,
    Measure.TENSOR_ACTIVE: pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    Measure.DRAM_ACTIVE: pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
    Measure.FP64_ACTIVE: pynvml.NVML_GPM_METRIC_FP64_UTIL,
    Measure.FP32_ACTIVE: pynvml.NVML_GPM_METRIC_FP32_UTIL,
    Measure.FP16_ACTIVE: pynvml.NVML_GPM_METRIC_FP16_UTIL,
}
# These are in MiB a second, and DCGM has them only for the whole GPU.
_TRAFFIC = {
    Measure.PCIE_SENDING: pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
    Measure.PCIE_RECEIVING: pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
    Measure.LINK_SENDING: pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
    Measure.LINK_RECEIVING: pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
}
# NVML refreshes the counters every 100 ms, and two samples must be further apart than that.
_SHORTEST_SECONDS = 0.2
# A whole GPU's figures are means over DCGM Exporter's interval. An instance is sampled at every check,
# because its busy time must go to the pod that had it then.
_GPU_SECONDS = 30
# Busy MIG instances have been seen at 130%. Anything beyond these bounds comes of a counter that was reset.
_MAX_PERCENT = 200
_MAX_MIB_A_SECOND = 2**24
# Users of this driver branch report that queries about MIG devices fail in a process that has sampled their
# instances. Preparing a claim needs those queries.
_LAST_BRANCH_WITH_MIG_FAULT = 535
# A metric's status and value. pynvml's attributes are slow to read.
_RESULT = struct.Struct("4xId24x")


class _Counters:
    """The last two samples of a GPU or a GPU instance, and the means between them."""

    def __init__(self, metrics: Mapping[Measure, int]) -> None:
        self._names = list(metrics)
        self._request = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, len(metrics))
        for metric, number in zip(self._request.metrics, metrics.values(), strict=False):
            metric.metricId = number
        self._samples: list[Any] = []
        self._sampled_at: float | None = None
        """When the last sample was taken, unless that failed."""
        self._means: Values = {}

    def means(self, take_sample: Callable[[Any], object], seconds: float) -> Values:
        """Return the means, which are renewed after `seconds`, or as soon as possible if there are none."""
        now = time.monotonic()
        earlier = self._sampled_at
        if earlier is not None and now - earlier < (seconds if self._means else _SHORTEST_SECONDS):
            return self._means
        self._sampled_at = None
        self._means = {}
        try:
            while len(self._samples) < 2:
                self._samples.append(pynvml.nvmlGpmSampleAlloc())
            self._samples.reverse()
            take_sample(self._samples[1])
            self._sampled_at = time.monotonic()
            if earlier is not None:
                self._means = self._compare_samples()
        except pynvml.NVMLError:
            pass  # A GPU works without these counters, and the other queries show whether it is broken.
        return self._means

    def free(self) -> None:
        while self._samples:
            optional(pynvml.nvmlGpmSampleFree, self._samples.pop(), errors=())

    def _compare_samples(self) -> Values:
        self._request.sample1, self._request.sample2 = self._samples
        pynvml.nvmlGpmMetricsGet(self._request)
        means: Values = {}
        results = _RESULT.iter_unpack(self._request.metrics)
        for name, (status, value) in zip(self._names, results, strict=False):
            if status != pynvml.NVML_SUCCESS:
                continue
            # NVML may also answer NaN, which is within no bounds.
            if name in _ACTIVITY and 0 <= value <= _MAX_PERCENT:
                means[name] = round(min(value / 100, 1), 6)
            elif name in _TRAFFIC and 0 <= value <= _MAX_MIB_A_SECOND:
                means[name] = int(value * MIB)
        return means


class ActivityMeter:
    """Samples one GPU. Both of the process's threads use it."""

    def __init__(self, driver_version: str | None) -> None:
        branch = (driver_version or "").partition(".")[0]
        self._samples_mig = not branch.isdecimal() or int(branch) > _LAST_BRANCH_WITH_MIG_FAULT
        self._lock = threading.Lock()
        self._is_supported: bool | None = None
        self._counters: dict[object, _Counters] = {}
        """Those of the GPU by its MIG mode, and those of each GPU instance by its MIG devices."""
        self._outdated: list[Collection[int] | None] = []

    def measure(self, handle: object, reading: GpuReading) -> tuple[Values, dict[int, Values]]:
        """Return the GPU's means, and those of each GPU instance by its ID."""
        # A prepare must not wait for a scan, nor free a sample that the scan is filling.
        if (reading.mig_enabled and not self._samples_mig) or not self._lock.acquire(blocking=False):
            return {}, {}
        try:
            return self._measure(handle, reading) if self._has_gpm(handle) else ({}, {})
        finally:
            self._lock.release()

    def restart(self, starts: Collection[int] | None = None) -> None:
        """Compare no later sample with an earlier one, for the instances at `starts` or else for all."""
        if self._counters and starts not in self._outdated:
            self._outdated.append(starts)

    def _has_gpm(self, handle: object) -> bool:
        if self._is_supported is None:
            try:
                self._is_supported = bool(pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice)
            except pynvml.NVMLError as error:
                if error.value in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
                    self._is_supported = False
        return bool(self._is_supported)

    def _measure(self, handle: object, reading: GpuReading) -> tuple[Values, dict[int, Values]]:
        is_mig = bool(reading.mig_enabled)
        instances = _gpu_instances(reading.instances)
        self._free_all_but({is_mig, *instances})
        metrics = _TRAFFIC if is_mig else _ACTIVITY | _TRAFFIC
        of_gpu = self._counters_of(is_mig, metrics).means(
            partial(pynvml.nvmlGpmSampleGet, handle), _GPU_SECONDS
        )
        of_instances = {
            devices[0].id: self._counters_of(devices, _ACTIVITY).means(
                partial(pynvml.nvmlGpmMigSampleGet, handle, devices[0].id), _SHORTEST_SECONDS
            )
            for devices in instances
        }
        return of_gpu, of_instances

    def _counters_of(self, key: object, metrics: Mapping[Measure, int]) -> _Counters:
        if key not in self._counters:
            self._counters[key] = _Counters(metrics)
        return self._counters[key]

    def _free_all_but(self, present: set[object]) -> None:
        while self._outdated:
            starts = self._outdated.pop()
            present = {
                key
                for key in present
                if starts is not None and not (isinstance(key, tuple) and key[0].start in starts)
            }
        for key in self._counters.keys() - present:
            self._counters.pop(key).free()


def _gpu_instances(devices: Sequence[MigInstance]) -> list[tuple[MigInstance, ...]]:
    """Group the MIG devices by GPU instance. One with no device has no counters."""
    by_id: dict[int, list[MigInstance]] = {}
    for device in devices:
        if device.uuid:
            by_id.setdefault(device.id, []).append(device)
    return list(map(tuple, by_id.values()))
