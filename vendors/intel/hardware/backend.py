"""The adapter for Intel GPUs on i915 and xe."""

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.api.health import FaultKind
from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.device_config import GpuSettings
from gpuyard.domain.gpu import RELEASED, Gpu, PowerLimits, Unavailability, UnavailableReason
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.partitioning import PartitionChange, Partitioning, PartitionProfile
from gpuyard.domain.partitions.layouts import SRIOV
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.vendors.backend import EventReporter, HardwareBackend, MpsDaemons, VendorMetadata
from gpuyard.vendors.hardware import pci, vfio
from gpuyard.vendors.hardware.blocking import SysfsWriter
from gpuyard.vendors.hardware.deadlines import MIN_GPUS_TO_BLAME_DRIVER
from gpuyard.vendors.hardware.host import Host, read_int, read_text
from gpuyard.vendors.intel.hardware import sriov
from gpuyard.vendors.intel.hardware.reader import GpuReader
from gpuyard.vendors.intel.profile.models import ACCELERATOR_IDS, MODELS, VENDOR, VENDOR_ID, looks_integrated
from gpuyard.vendors.intel.profile.upstream import KERNEL_DRIVERS
from gpuyard.vendors.scan_options import ScanOptions

_WRITE_TIMEOUTS = 3
_SURVIVING = Unavailability(
    UnavailableReason.DRIVER_UNUSABLE, "it is in survivability mode; flash its firmware"
)
_NO_CARD_ANSWERS = Unavailability(
    UnavailableReason.DRIVER_HUNG, "the driver did not answer for any of the node's GPUs"
)


class IntelBackend:
    mps_daemons: MpsDaemons | None = None

    def __init__(self, host: Host, report: EventReporter | None = None) -> None:
        self._host = host
        self._report = report
        self._bus = pci.Bus(host, VENDOR_ID)
        self._readers: dict[object, GpuReader] = {}
        self._turn = asyncio.Lock()
        self._writer = SysfsWriter(host.driver_timeout * _WRITE_TIMEOUTS)
        self._wedged: set[object] = set()
        self._hung: set[str] = set()
        self._driver_hung = False
        self._samples: dict[str, Sample] = {}

    async def scan(self) -> Sequence[Gpu]:
        return await self.scan_with(ScanOptions())

    async def scan_with(self, options: ScanOptions) -> Sequence[Gpu]:
        async with self._turn:
            return await self._scan(options)

    async def _scan(self, options: ScanOptions) -> Sequence[Gpu]:
        gpus = {
            (device, gpu.nodes, gpu.problem): gpu
            for device in self._devices()
            for gpu in [self._from_sysfs(device)]
        }
        began = time.monotonic()
        self._readers = {k: self._readers.get(k) or GpuReader(self._host, g.pci) for k, g in gpus.items()}
        cards = [(gpu, self._readers[key]) for key, gpu in gpus.items()]
        answers = await asyncio.gather(*(self._read(*card, options) for card in cards))
        problems = self._blame([(gpu, answer) for (gpu, _), answer in zip(cards, answers, strict=True)])
        wedged = {key for key, reader in self._readers.items() if reader.facts and reader.facts.wedged}
        told, self._wedged = self._wedged, wedged
        for key, gpu in gpus.items():
            if self._report and key in self._wedged - told:
                self._report(DriverEvent(gpu.address, FaultKind.WEDGED, "its driver refuses every call"))
        self._samples = {gpu.address: _sample(gpu, reader, began) for gpu, reader in cards}
        return [
            replace(_with_facts(gpu, reader), problem=gpu.problem or problems.get(gpu.address))
            for gpu, reader in cards
        ]

    async def release_driver(self) -> Sequence[Gpu]:
        self._samples = {}
        return [replace(self._from_sysfs(device), problem=RELEASED) for device in self._devices()]

    def _devices(self) -> list[PciDevice]:
        found = self._bus.display_devices()
        return [
            own for own in found if own.class_code in (0x0300, 0x0380) or own.device_id in ACCELERATOR_IDS
        ]

    async def repartition(self, gpu: Gpu, change: PartitionChange) -> Sequence[Gpu]:
        if change.functions is not None:
            folder, seconds = pci.folder(self._host, gpu.address), self._host.driver_timeout
            await self._writer.run(gpu.address, partial(sriov.provision, folder, change.functions, seconds))
        return await self.scan()

    async def apply_settings(self, gpu: Gpu, tuning: GpuSettings) -> None:
        raise GpuyardError("Intel's drivers have no such settings")

    async def bind_to_vfio(self, gpu: Gpu) -> Sequence[Gpu]:
        preferred = "xe-vfio-pci" if gpu.pci.driver == "xe" else vfio.GENERIC
        return await self._rebind(gpu, [vfio.choose_driver(self._host, gpu, preferred)])

    async def rebind_to_host(self, gpu: Gpu, driver: str | None) -> Sequence[Gpu]:
        return await self._rebind(gpu, [driver] if driver else KERNEL_DRIVERS)

    async def _rebind(self, gpu: Gpu, drivers: Sequence[str]) -> Sequence[Gpu]:
        async with self._turn:
            await self._writer.run(gpu.address, partial(vfio.rebind, self._host, gpu, drivers))
            return await self._scan(ScanOptions())

    def samples(self) -> Mapping[str, Sample]:
        return self._samples

    def handle_uevent(self, uevent: Mapping[str, str]) -> None:
        # `none` only tells of a reset that is over.
        methods = [method for method in uevent.get("WEDGED", "").split(",") if method not in ("", "none")]
        address = uevent.get("DEVPATH", "").partition("/drm/")[0].rpartition("/")[2]
        if self._report and methods and address in self._samples:
            message = f"its driver has given it up as wedged, and suggests: {', '.join(methods):.100}"
            self._report(DriverEvent(address, FaultKind.WEDGED, message))

    def shared_edits(self) -> ContainerEdits:
        """The workload's image brings its own user-space driver."""
        return ContainerEdits()

    def device_edits(self, gpu: Gpu, *, admin: bool) -> ContainerEdits:
        nodes = pci.drm_nodes(self._host, gpu.address)
        if not nodes:
            raise GpuyardError(f"/dev/dri/card<N> is missing: the driver has made none for {gpu.address}")
        # MEI is the firmware interface, so it is for administrators only.
        mei = sorted(pci.folder(self._host, gpu.address).glob("*/mei/mei[0-9]*")) if admin else []
        return ContainerEdits(nodes=(*nodes, *(pci.device_node(f"/dev/{path.name}", path) for path in mei)))

    async def collect_metadata(self, gpus: Sequence[Gpu]) -> VendorMetadata | None:
        return None

    async def close(self) -> None:
        """Nothing is kept open between scans."""

    def _from_sysfs(self, device: PciDevice) -> Gpu:
        folder, model = pci.folder(self._host, device.address), MODELS.get(device.device_id)
        nodes = pci.drm_paths(self._host, device.address)
        most = read_int(folder / "sriov_totalvfs")
        probed = most and read_int(folder / "sriov_drivers_autoprobe")
        functions = sriov.functions(folder) if most else ()
        profiles = (PartitionProfile("vf", 0, 0, 1, most or 0, {}),)
        partitioning = most and Partitioning(
            SRIOV, bool(functions), False, most, profiles, (), True, functions
        )
        problem, is_function = pci.driver_problem(device, *KERNEL_DRIVERS), (folder / "physfn").exists()
        return Gpu(
            VENDOR,
            device,
            type="vf" if is_function else "gpu",
            parent=(folder / "physfn").resolve().name if is_function else None,
            serial=_device_uid(folder),
            integrated=looks_integrated(device),
            product_name=model.product_name if model else None,
            architecture=model.family.architecture if model else None,
            driver_version=None if problem else self._driver_version(device),
            partitioning=partitioning or None,
            nodes=nodes,
            details={"sriov": bool(probed)},
            problem=problem or self._problem(device, nodes),
        )

    def _problem(self, device: PciDevice, nodes: Sequence[str]) -> Unavailability | None:
        folder = pci.folder(self._host, device.address)
        if (folder / "survivability_mode").exists():
            return _SURVIVING
        if not nodes:
            return Unavailability(
                UnavailableReason.DRIVER_UNUSABLE, f"{device.driver} is bound but has made no DRM device"
            )
        if (folder / "virtfn0").exists():
            return Unavailability(
                UnavailableReason.PARTITIONED, "it has virtual functions, which are offered in its place"
            )
        return None

    def _driver_version(self, device: PciDevice) -> str | None:
        """Only an out-of-tree module has a version of its own."""
        own = read_text(self._host.path(f"/sys/module/{device.driver}/version"))
        return own or read_text(self._host.path("/proc/sys/kernel/osrelease"))

    async def _read(self, gpu: Gpu, reader: GpuReader, options: ScanOptions) -> bool:
        """Returns whether the card has answered."""
        is_due = self._report and gpu.responsive and (options.measuring or not reader.sample)
        return all(await asyncio.gather(reader.identify(), *([reader.measure()] if is_due else [])))

    def _blame(self, answers: Sequence[tuple[Gpu, bool]]) -> dict[str, Unavailability]:
        """Returns the problem of each GPU that has not answered, by address."""
        silent = {gpu.address for gpu, answered in answers if not answered}
        cards = {gpu.address for gpu, _ in answers if gpu.responsive and not gpu.parent} - self._hung
        was_hung = self._driver_hung
        self._driver_hung = len(cards) >= MIN_GPUS_TO_BLAME_DRIVER and cards <= silent
        # When the driver recovers, a scan can come between one card's answer and the next one's.
        self._hung = self._hung & silent if self._driver_hung or was_hung else silent
        hung = Unavailability(
            UnavailableReason.HUNG, f"its driver did not answer within {self._host.driver_timeout:g} s"
        )
        return {address: hung if address in self._hung else _NO_CARD_ANSWERS for address in silent}


def _sample(gpu: Gpu, reader: GpuReader, began: float) -> Sample:
    if gpu.problem == _SURVIVING:
        return Sample(began, {Measure.SURVIVABILITY: 1})
    if not reader.sample:
        return Sample(0, {})
    return replace(reader.sample, values={**reader.sample.values, Measure.SURVIVABILITY: 0})


def _with_facts(gpu: Gpu, reader: GpuReader) -> Gpu:
    if not (facts := reader.facts):
        return gpu
    watts = (reader.sensors.power_limit if reader.sensors else None) or facts.power_limit
    return replace(
        gpu,
        # The PCIe serial comes first, so that a kernel which adds the UID changes no card's serial.
        serial=facts.serial or gpu.serial,
        memory_mib=facts.memory_mib,
        memory_source=facts.memory_source,
        integrated=facts.integrated,
        firmware=facts.firmware,
        power=PowerLimits(current=round(watts or 0) or None),
    )


def _device_uid(folder: Path) -> str | None:
    """xe keeps this in memory, so reading it wakes nothing. The file appears after the DRM device does."""
    text = (read_text(folder / "device_uid") or "").removeprefix("\ufeff").lower()
    match = re.fullmatch("(?:0x)?([0-9a-f]{1,16})", text)
    return f"0x{match[1]:0>16}" if match and not pci.is_placeholder(int(match[1], 16)) else None


BACKEND: type[HardwareBackend] = IntelBackend
