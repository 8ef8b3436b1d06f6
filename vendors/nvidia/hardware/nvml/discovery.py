"""Keeps the latest reading of each NVIDIA GPU. Scans refresh them, and a prepare never waits for a scan."""

import asyncio
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import RELEASED, Unavailability, UnavailableReason
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.pci import PciDevice, pci_order
from gpuyard.domain.telemetry import Sample
from gpuyard.vendors.backend import FULL_SCAN, EventReporter, ScanOptions
from gpuyard.vendors.hardware import pci
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.driver.installation import Driver
from gpuyard.vendors.nvidia.hardware.nvml.reader import Reader
from gpuyard.vendors.nvidia.hardware.nvml.worker import KilledProcess
from gpuyard.vendors.nvidia.profile.readings import VENDOR_ID, DriverReading, GpuReading

MODULE = "nvidia"

Readings = Mapping[str, GpuReading | Unavailability]
"""Each GPU's reading, or why there is none, by PCI address."""


@dataclass(frozen=True)
class ScanResult:
    devices: Sequence[PciDevice] = ()
    driver: DriverReading = field(default_factory=DriverReading)
    readings: Readings = field(default_factory=dict)


class Discovery:
    """Owns the NVML reader.

    A scan holds the lock only while it starts. A change of partitions runs beside a scan, and a rebind
    restarts the scan.
    """

    def __init__(self, host: Host, driver: Callable[[], Driver], report: EventReporter | None) -> None:
        self.findings = ScanResult()
        self.samples: dict[str, Sample] = {}
        self.error_codes: Mapping[str, int | None] = {}
        """NVML's error code for each GPU that the last scan failed to read."""
        self.observing = False
        self._host = host
        self._driver = driver
        self._report = report
        self._bus = pci.Bus(host, VENDOR_ID)
        self._lock = asyncio.Lock()
        self._one_scan_at_a_time = asyncio.Lock()
        self._scan: asyncio.Task[tuple[DriverReading, Readings]] | None = None
        self._newer_than_scan: set[str] = set()
        self._released = False
        self._reader: Reader | None = None
        self._reader_started_with: object = None
        self._killed: dict[Process, KilledProcess] = {}

    async def scan(self, options: ScanOptions = FULL_SCAN) -> None:
        async with self._one_scan_at_a_time:
            while not await self._try_scan(options):
                pass
            if options.observing:
                async with self._lock:
                    if self._reader:
                        await self._reader.release()

    async def repartition(self, address: str, change: PartitionChange) -> None:
        """Apply the change and read that GPU alone. Raise if NVML fails, or if the GPU cannot be changed."""
        async with self._lock:
            self._newer_than_scan.add(address)
            devices, problems = await self._open()
            if address not in problems and self._reader:
                self._update([address], devices, *await self._reader.repartition(address, change))
            elif change:
                raise GpuyardError(
                    problems[address].message if address in problems else "it has left the bus"
                )
            else:
                self._update([address], devices, self.findings.driver, problems)

    @asynccontextmanager
    async def closed(self, addresses: Collection[str]) -> AsyncIterator[None]:
        """Close NVML, which has every GPU open, for the block.

        Afterwards read only the GPUs at `addresses`.
        """
        async with self._lock:
            await self.close()
            # A killed process has the GPUs open until it has ended, which can take seconds.
            await self.wait_for_killed(self._host.driver_timeout)
            yield
            devices, problems = await self._open()
            driver = self.findings.driver
            readings: dict[str, GpuReading | Unavailability] = dict(problems)
            readable = [
                device.address
                for device in devices
                if device.address in addresses and device.address not in problems
            ]
            if readable and self._reader:
                driver, found = await self._reader.read(readable, urgent=True, measuring=False)
                readings |= found
            for address in addresses:
                self.samples.pop(address, None)
            self._update(addresses, devices, driver, readings)

    async def release_driver(self) -> None:
        """Close NVML. Nothing opens the driver again until the next scan."""
        async with self._lock:
            self._released = True
            devices, problems = await self._open()
            self.findings = ScanResult(devices, DriverReading(), problems)

    async def close(self) -> None:
        scan, self._scan = self._scan, None
        reader, self._reader = self._reader, None
        try:
            if scan and scan.cancel():
                await asyncio.wait([scan])
        finally:
            if reader:
                await reader.close()

    async def wait_for_killed(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for process in list(self._killed):
                    await process.wait()

    async def _try_scan(self, options: ScanOptions) -> bool:
        """Scan once. Return False if NVML was closed meanwhile, so that the scan has to be repeated."""
        async with self._lock:
            self._released = False
            self.observing = options.observing
            last_reader = self._reader
            devices, problems = await self._open()
            if not self._reader:
                self.findings = ScanResult(devices, DriverReading(), problems)
                return True
            is_unchanged = self._reader is last_reader and list(devices) == list(self.findings.devices)
            if options.observing and not options.measuring and is_unchanged:
                return True
            self._newer_than_scan.clear()
            addresses = [device.address for device in devices if device.address not in problems]
            scan = asyncio.create_task(self._reader.read(addresses, measuring=options.measuring))
            self._scan = scan
        try:
            await asyncio.wait([scan])
        finally:
            scan.cancel()
        if self._scan is not scan:
            return False
        driver, readings = scan.result()
        self.error_codes = self._reader.error_codes()
        # A GPU that was repartitioned meanwhile keeps its newer reading. The scan may have read it before the
        # change, or in the middle of it.
        newer = {
            address: reading
            for address, reading in self.findings.readings.items()
            if address in self._newer_than_scan & readings.keys()
        }
        self.findings = ScanResult(devices, driver, {**readings, **newer, **problems})
        return True

    async def _open(self) -> tuple[Sequence[PciDevice], Mapping[str, Unavailability]]:
        """List the PCI devices, and why NVML cannot be asked about some of them.

        Start a reader for the rest.
        """
        devices = self._bus.display_devices()
        if self._released:
            await self.close()
            return devices, {device.address: RELEASED for device in devices}
        problems = {
            device.address: problem for device in devices if (problem := pci.driver_problem(device, MODULE))
        }
        bound = [device for device in devices if device.address not in problems]
        if not bound:
            await self.close()
            return devices, problems
        try:
            library = self._driver().nvml
        except GpuyardError as error:
            await self.close()
            unusable = Unavailability(UnavailableReason.DRIVER_UNUSABLE, str(error))
            return devices, problems | {device.address: unusable for device in bound}
        # A process keeps the library and the list of GPUs that it started with.
        if not self._reader or (library, bound, self.observing) != self._reader_started_with:
            await self.close()
            self._reader = Reader(
                self._host, library, self._killed, self._report, self.samples, observing=self.observing
            )
            self._reader_started_with = library, bound, self.observing
        return devices, problems

    def _update(
        self,
        addresses: Collection[str],
        devices: Sequence[PciDevice],
        driver: DriverReading,
        readings: Readings,
    ) -> None:
        """Replace the readings of the GPUs at `addresses`.

        The other GPUs keep the binding under which they were read, which shows whether their readings are out
        of date.
        """
        fresh = [device for device in devices if device.address in addresses]
        others = [device for device in self.findings.devices if device.address not in addresses]
        self.findings = ScanResult(
            sorted([*others, *fresh], key=lambda device: pci_order(device.address)),
            driver if driver.version else self.findings.driver,
            {device.address: self.findings.readings[device.address] for device in others}
            | {device.address: readings[device.address] for device in fresh},
        )
