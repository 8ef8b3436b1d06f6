"""What is known of each NVIDIA card. Scans keep it current, and a prepare's work never waits for one."""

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
from gpuyard.vendors.backend import EventReporter
from gpuyard.vendors.hardware import pci
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.driver.installation import Driver
from gpuyard.vendors.nvidia.hardware.nvml.reader import Reader
from gpuyard.vendors.nvidia.hardware.nvml.worker import KilledProcess
from gpuyard.vendors.nvidia.profile.readings import VENDOR_ID, DriverReading, GpuReading
from gpuyard.vendors.scan_options import ScanOptions

MODULE = "nvidia"

Cards = Mapping[str, GpuReading | Unavailability]
"""By PCI address."""


@dataclass(frozen=True)
class ScanResult:
    devices: Sequence[PciDevice] = ()
    driver: DriverReading = field(default_factory=DriverReading)
    cards: Cards = field(default_factory=dict)


class Discovery:
    """A scan holds the lock only while it starts. A change runs beside it, and a rebind restarts it."""

    def __init__(self, host: Host, driver: Callable[[], Driver], report: EventReporter | None) -> None:
        self.findings = ScanResult()
        self.samples: dict[str, Sample] = {}
        self.observing = False
        self._host = host
        self._driver = driver
        self._report = report
        self._bus = pci.Bus(host, VENDOR_ID)
        self._lock = asyncio.Lock()
        self._one_scan_at_a_time = asyncio.Lock()
        self._scan: asyncio.Task[tuple[DriverReading, Cards]] | None = None
        self._newer_than_scan: set[str] = set()
        self._released = False
        self._reader: Reader | None = None
        self._reader_knows: object = None
        self._killed: dict[Process, KilledProcess] = {}

    async def scan(self, options: ScanOptions = ScanOptions()) -> None:  # noqa: B008 - it is immutable
        async with self._one_scan_at_a_time:
            while not await self._try_scan(options):
                pass
            if options.observing:
                async with self._lock:
                    if self._reader:
                        await self._reader.release()

    async def repartition(self, address: str, change: PartitionChange) -> None:
        """Reads that card alone. It raises if NVML fails, or if a change is asked of an unusable card."""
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
        """NVML, which has every card open, is closed for the block. Then only these cards are read."""
        async with self._lock:
            await self.close()
            # A killed process has the cards open until it has ended, which can take seconds.
            await self.wait_for_killed(self._host.driver_timeout)
            yield
            devices, problems = await self._open()
            driver, cards = self.findings.driver, dict[str, GpuReading | Unavailability](problems)
            readable = [d.address for d in devices if d.address in addresses and d.address not in problems]
            if readable and self._reader:
                driver, found = await self._reader.read(readable, urgent=True, measuring=False)
                cards |= found
            for address in addresses:
                self.samples.pop(address, None)
            self._update(addresses, devices, driver, cards)

    async def release_driver(self) -> None:
        """Nothing opens the driver again until the next scan."""
        async with self._lock:
            self._released = True
            devices, problems = await self._open()
            self.findings = ScanResult(devices, DriverReading(), problems)

    async def close(self) -> None:
        scan, reader, self._scan, self._reader = self._scan, self._reader, None, None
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
        """False if NVML had to be closed under it."""
        async with self._lock:
            self._released, self.observing, last_reader = False, options.observing, self._reader
            devices, problems = await self._open()
            if not self._reader:
                self.findings = ScanResult(devices, DriverReading(), problems)
                return True
            is_unchanged = self._reader is last_reader and list(devices) == list(self.findings.devices)
            if options.observing and not options.measuring and is_unchanged:
                return True
            self._newer_than_scan.clear()
            addresses = [device.address for device in devices if device.address not in problems]
            self._scan = scan = asyncio.create_task(self._reader.read(addresses, measuring=options.measuring))
        try:
            await asyncio.wait([scan])
        finally:
            scan.cancel()
        if self._scan is not scan:
            return False
        driver, cards = scan.result()
        # The scan may have read such a card before its change, or in the middle of it.
        newer = {
            at: card for at, card in self.findings.cards.items() if at in self._newer_than_scan & cards.keys()
        }
        self.findings = ScanResult(devices, driver, {**cards, **newer, **problems})
        return True

    async def _open(self) -> tuple[Sequence[PciDevice], Mapping[str, Unavailability]]:
        """Lists the bus, and why NVML cannot be asked about some cards. The reader then suits the rest."""
        devices = self._bus.display_devices()
        if self._released:
            await self.close()
            return devices, {device.address: RELEASED for device in devices}
        problems = {d.address: problem for d in devices if (problem := pci.driver_problem(d, MODULE))}
        if not (bound := [device for device in devices if device.address not in problems]):
            await self.close()
            return devices, problems
        try:
            library = self._driver().nvml
        except GpuyardError as error:
            await self.close()
            unusable = Unavailability(UnavailableReason.DRIVER_UNUSABLE, str(error))
            return devices, problems | {device.address: unusable for device in bound}
        # A process keeps the library and the list of cards that it started with.
        if not self._reader or (library, bound, self.observing) != self._reader_knows:
            await self.close()
            self._reader = Reader(
                self._host, library, self._killed, self._report, self.samples, observing=self.observing
            )
            self._reader_knows = library, bound, self.observing
        return devices, problems

    def _update(
        self, addresses: Collection[str], devices: Sequence[PciDevice], driver: DriverReading, cards: Cards
    ) -> None:
        """The other cards keep the binding that they were read under, which shows if they are out of date."""
        fresh = [device for device in devices if device.address in addresses]
        others = [device for device in self.findings.devices if device.address not in addresses]
        self.findings = ScanResult(
            sorted([*others, *fresh], key=lambda device: pci_order(device.address)),
            driver if driver.version else self.findings.driver,
            {device.address: self.findings.cards[device.address] for device in others}
            | {device.address: cards[device.address] for device in fresh},
        )
