"""NVIDIA's `HardwareBackend`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.device_config import GpuSettings
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.vendors.backend import (
    FULL_SCAN,
    EventReporter,
    HardwareBackend,
    ScanOptions,
    VendorMetadata,
)
from gpuyard.vendors.hardware import pci, vfio
from gpuyard.vendors.hardware.blocking import SysfsWriter
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.driver.device_nodes import gpu_nodes, shared_nodes, with_capability_nodes
from gpuyard.vendors.nvidia.hardware.driver.injection import driver_edits
from gpuyard.vendors.nvidia.hardware.driver.installation import Driver, find_driver, injected_driver
from gpuyard.vendors.nvidia.hardware.metadata import MetadataCollector
from gpuyard.vendors.nvidia.hardware.mps.orders import MpsOrders
from gpuyard.vendors.nvidia.hardware.nvml.discovery import MODULE, Discovery, ScanResult
from gpuyard.vendors.nvidia.hardware.smi.command import Smi
from gpuyard.vendors.nvidia.hardware.smi.persistence import Persistence, reset
from gpuyard.vendors.nvidia.hardware.smi.settings import tune
from gpuyard.vendors.nvidia.hardware.uvm import UvmLoader
from gpuyard.vendors.nvidia.profile.readings import DriverReading, GpuReading, describe

_RESET_TIMEOUTS = 10
_EXIT_SECONDS = 3


class NvidiaBackend(HardwareBackend):
    can_reset = True

    def __init__(self, host: Host, report: EventReporter | None = None) -> None:
        super().__init__(host, report)
        self._discovery = Discovery(host, self._driver_to_run, report)
        self._smi = Smi(host.driver_timeout * 2)
        self._persistence = Persistence(self._smi)
        self._uvm = UvmLoader(host)
        self._writer = SysfsWriter(host.driver_timeout * 3)
        self.mps_daemons = MpsOrders(host)
        self._samples: dict[str, Sample] = {}
        self._driver: Driver | None = None
        self._injected = injected_driver(host) if host.injected_driver else None
        self._metadata = MetadataCollector(host)
        self._readings: dict[str, GpuReading] = {}
        self._gpus: list[Gpu] = []
        self._gpus_computed_from: object = None

    async def scan(self, options: ScanOptions = FULL_SCAN) -> Sequence[Gpu]:
        await self._discovery.scan(options)
        return await self._current()

    async def release_driver(self) -> Sequence[Gpu]:
        await self._discovery.release_driver()
        return await self._current()

    async def repartition(self, gpu: Gpu, change: PartitionChange) -> Sequence[Gpu]:
        await self._discovery.repartition(gpu.address, change)
        return await self._current()

    async def apply_settings(self, gpu: Gpu, settings: GpuSettings) -> None:
        await tune(self._smi, self._driver_to_run(), gpu, settings)

    async def bind_to_vfio(self, gpu: Gpu) -> Sequence[Gpu]:
        target = vfio.choose_driver(self._host, gpu)
        if gpu.pci.driver == MODULE:
            with suppress(GpuyardError):  # A GPU can be passed through with no user-space driver.
                await self._persistence.suspend(self._driver_to_run(), gpu.address)
        try:
            await self._rebind(gpu, target)
        except GpuyardError:
            await self._restore_persistence(gpu)
            raise
        return await self._current()

    async def rebind_to_host(self, gpu: Gpu, driver: str | None) -> Sequence[Gpu]:
        await self._rebind(gpu, driver or MODULE)
        await self._restore_persistence(gpu)
        return await self._current()

    async def reset(self, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        driver = self._driver_to_run()
        addresses = [gpu.address for gpu in gpus]
        async with self._discovery.closed(addresses):
            await reset(driver, addresses, self._host.driver_timeout * _RESET_TIMEOUTS)
        return await self._current()

    def readings(self) -> tuple[DriverReading, Mapping[str, GpuReading | Unavailability]]:
        """Return what NVML reported in the last scan: about the driver, and about each GPU by PCI address."""
        return self._discovery.findings.driver, self._discovery.findings.readings

    def nvml_error_code(self, address: str) -> int | None:
        """Return the error with which NVML refused to read this GPU in the last scan."""
        return self._discovery.error_codes.get(address)

    async def _rebind(self, gpu: Gpu, driver: str) -> None:
        async with self._discovery.closed([gpu.address]):
            await self._writer.run(gpu.address, partial(vfio.rebind, self._host, gpu, [driver]))

    async def _restore_persistence(self, gpu: Gpu) -> None:
        if pci.driver(self._host, gpu.address) == MODULE:
            with suppress(GpuyardError):  # The GPU works without it, and only starts more slowly.
                await self._persistence.restore(self._driver_to_run(), gpu.address)

    def _serves_containers(self) -> bool:
        return not (self._injected or self._discovery.observing)

    def _driver_to_run(self) -> Driver:
        return self._injected or self._installed_driver()

    async def _current(self) -> Sequence[Gpu]:
        """Return the GPUs from the newest readings, so that a late scan cannot undo what a prepare found."""
        answering = any(
            isinstance(reading, GpuReading) for reading in self._discovery.findings.readings.values()
        )
        if answering and self._host.may_load_modules and self._serves_containers():
            with suppress(GpuyardError):  # If the driver has just gone, `_described` reports that.
                await self._uvm.ensure(self._installed_driver())
        return self._described(self._discovery.findings)

    def _described(self, findings: ScanResult) -> Sequence[Gpu]:
        readings = findings.readings
        on_host = bool(findings.devices) and self._is_on_host()
        if self._gpus_computed_from != (findings, on_host):  # Most scans find nothing new.
            described = describe(findings.devices, findings.driver, readings)
            self._gpus = [replace(gpu, host_driver=on_host) for gpu in described]
            self._gpus_computed_from = findings, on_host
        gpus = [with_capability_nodes(self._host, gpu) for gpu in self._gpus]
        self._readings |= {
            address: reading for address, reading in readings.items() if isinstance(reading, GpuReading)
        }
        self._samples = {gpu.address: self._sample(gpu) for gpu in gpus if gpu.address in self._readings}
        try:
            if self._serves_containers() and any(gpu.responsive for gpu in gpus):
                self.shared_edits()
        # If GPUs that cannot be prepared were advertised, their pods would never start.
        except GpuyardError as error:
            problem = Unavailability(UnavailableReason.DRIVER_UNUSABLE, self._uvm.failure or str(error))
            return [replace(gpu, problem=problem if gpu.responsive else gpu.problem) for gpu in gpus]
        return gpus

    def samples(self) -> Mapping[str, Sample]:
        return self._samples

    def shared_edits(self) -> ContainerEdits:
        edits = driver_edits(self._installed_driver(), self._gpus)
        return replace(edits, nodes=shared_nodes(self._host))

    def device_edits(self, gpu: Gpu, *, admin: bool) -> ContainerEdits:
        return ContainerEdits(nodes=gpu_nodes(self._host, gpu))

    async def collect_metadata(self, gpus: Sequence[Gpu]) -> VendorMetadata | None:
        if not any(gpu.driver_version for gpu in gpus):
            return None
        return await self._metadata.run(self._driver_to_run(), gpus, self._readings)

    async def close(self) -> None:
        await self._discovery.close()
        # A scan that was cancelled has killed its process, which must end before the event loop does.
        await self._discovery.wait_for_killed(_EXIT_SECONDS)

    def _sample(self, gpu: Gpu) -> Sample:
        """Return the GPU's sample.

        A GPU that has stopped answering keeps its index and minor, so that its last Xid stays in the same
        metric series.
        """
        reading = self._readings[gpu.address]
        measured = self._discovery.samples.get(gpu.address)
        details = {
            key: str(n) for key, n in (("index", reading.index), ("minor", reading.minor)) if n is not None
        }
        if not (measured and gpu.responsive):
            return Sample(0, {}, details)
        limit = {Measure.POWER_LIMIT.value: reading.power.enforced} if reading.power.enforced else {}
        values = {**measured.values, **limit}
        if Measure.LINKS_UP in values and self._may_have_absent_peer(reading):
            del values[Measure.LINKS_UP]
        return Sample(measured.time, values, details, partitions=measured.partitions)

    def _may_have_absent_peer(self, reading: GpuReading) -> bool:
        """Return whether NVLinks may be down because the GPU at their far end is in MIG mode or is away."""
        return not any(link.to_switch for link in reading.links) and any(
            not isinstance(other, GpuReading) or other.mig_enabled
            for other in self._discovery.findings.readings.values()
            if other is not reading
        )

    def _is_on_host(self) -> bool:
        with suppress(GpuyardError):
            return not self._installed_driver().is_containerized
        return False

    def _installed_driver(self) -> Driver:
        if not (self._driver and self._driver.is_installed()):
            self._driver = find_driver(self._host)
        return self._driver


BACKEND = NvidiaBackend
