"""The names that NVIDIA's DRA driver and device plugin use."""

import re
from collections.abc import Iterable, Mapping, Sequence

from gpuyard.api.attributes import Attributes, Version, memory_capacity
from gpuyard.api.gpu import Gpu
from gpuyard.api.labels import Labels
from gpuyard.api.serials import serial_labels
from gpuyard.api.telemetry import Report, Series
from gpuyard.vendors.dialect import Dialect
from gpuyard.vendors.nvidia.dialect.config import check_config
from gpuyard.vendors.nvidia.dialect.labels import feature_labels
from gpuyard.vendors.nvidia.dialect.metrics import series
from gpuyard.vendors.nvidia.dialect.stack import DRIVER, MONITORING_RESOURCE, RESOURCE, STACK
from gpuyard.vendors.nvidia.readings import VENDOR


class NvidiaDialect:
    vendor = VENDOR
    driver = DRIVER
    compute_api = "CUDA"
    stack = STACK

    def device_name(self, gpu: Gpu) -> str:
        return "gpu-" + re.sub(r"[:.]", "-", gpu.address)

    def plugin_device(self, gpu: Gpu) -> tuple[str, str] | None:
        return (RESOURCE, gpu.uuid) if gpu.uuid else None

    def monitoring_resources(self, gpu: Gpu) -> Sequence[str]:
        return (MONITORING_RESOURCE,)

    def attributes(self, gpu: Gpu, *, faulty: bool = False) -> Attributes:
        return {
            "type": gpu.type,
            "uuid": gpu.uuid or "",
            "productName": gpu.product_name or "",
            "brand": gpu.details.get("brand", "Unknown"),
            "architecture": gpu.architecture or "Unknown",
            "cudaComputeCapability": Version(gpu.compute_capability),
            "driverVersion": Version(gpu.driver_version),
            "cudaDriverVersion": Version(gpu.compute_api_version),
            "addressingMode": gpu.details.get("addressingMode"),
        }

    def metrics(self, report: Report) -> Iterable[Series]:
        return series(report)

    def capacity(self, gpu: Gpu) -> Mapping[str, str]:
        return memory_capacity(gpu)

    def labels(self, gpus: Sequence[Gpu], machine: str | None) -> Labels:
        serials = [(g.chassis_serial or "N/A", g.serial or "N/A") for g in gpus if g.identity == "card"]
        return {**feature_labels(gpus, machine), **serial_labels(serials)}

    def check_config(self, parameters: object) -> None:
        check_config(parameters)

    def held_by(self, resource: str, device: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        if resource == self.driver:
            minor = re.fullmatch(r"gpu-([0-9]+)(-mig-.+)?", device)
            named = [gpu for gpu in gpus if minor and f"/dev/nvidia{minor[1]}" in gpu.nodes]
            return named or [gpu for gpu in gpus if self.device_name(gpu) == device] or gpus
        # A device plugin may rename its resource and number its replicas, but the ID keeps the UUID.
        named = [gpu for gpu in gpus if (gpu.uuid and gpu.uuid in device) or gpu.address == device]
        if device.startswith("GPU-"):  # A UUID that no GPU has was that of one which has gone.
            return named
        # NVIDIA's network cards share the domain.
        return named or (gpus if re.match(r"nvidia\.com/(p?gpu|mig-)", resource) else ())


DIALECT: Dialect = NvidiaDialect()
