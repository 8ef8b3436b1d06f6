"""Intel's `HardwareBackend`, for GPUs on the kernel drivers i915 and xe."""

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
from gpuyard.domain.gpu import RELEASED, Gpu, PowerLimits, Unavailability, UnavailableReason
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.partitioning import PartitionChange, Partitioning, PartitionProfile
from gpuyard.domain.partitions.layouts import SRIOV
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.vendors.backend import (
    FULL_SCAN,
    EventReporter,
    HardwareBackend,
    ScanOptions,
)
from gpuyard.vendors.hardware import pci, vfio
from gpuyard.vendors.hardware.blocking import SysfsWriter
from gpuyard.vendors.hardware.deadlines import MIN_GPUS_TO_BLAME_DRIVER
from gpuyard.vendors.hardware.host import Host, read_int, read_text
from gpuyard.vendors.intel.hardware import sriov
from gpuyard.vendors.intel.hardware.reader import GpuReader
from gpuyard.vendors.intel.profile.models import ACCELERATOR_IDS, MODELS, VENDOR, VENDOR_ID, looks_integrated
from gpuyard.vendors.intel.profile.upstream import KERNEL_DRIVERS

_WRITE_TIMEOUTS = 3
_IN_SURVIVABILITY_MODE = Unavailability(
    UnavailableReason.DRIVER_UNUSABLE, "it is in survivability mode; flash its firmware"
)
_NO_GPU_ANSWERS = Unavailability(
    UnavailableReason.DRIVER_HUNG, "the driver did not answer for any of the node's GPUs"
)


class IntelBackend(HardwareBackend):
    def __init__(self, host: Host, report: EventReporter | None = None) -> None:
        super().__init__(host, report)
        self._bus = pci.Bus(host, VENDOR_ID)
        self._readers: dict[object, GpuReader] = {}
        self._lock = asyncio.Lock()
        self._writer = SysfsWriter(host.driver_timeout * _WRITE_TIMEOUTS)
        self._wedged: set[object] = set()
        self._hung: set[str] = set()
        self._driver_hung = False
        self._samples: dict[str, Sample] = {}

    async def scan(self, options: ScanOptions = FULL_SCAN) -> Sequence[Gpu]:
        async with self._lock:
            return await self._scan(options)

    async def _scan(self, options: ScanOptions) -> Sequence[Gpu]:
        # A reader is kept for as long as its GPU has the same binding, device nodes and problem.
        gpus = {(gpu.pci, gpu.nodes, gpu.problem): gpu for gpu in map(self._from_sysfs, self._devices())}
        began = time.monotonic()
        self._readers = {
            key: self._readers.get(key) or GpuReader(self._host, gpu.pci) for key, gpu in gpus.items()
        }
        pairs = [(gpu, self._readers[key]) for key, gpu in gpus.items()]
        answered = await asyncio.gather(*(self._read(gpu, reader, options) for gpu, reader in pairs))
        hangs = self._classify_hangs(list(zip(gpus.values(), answered, strict=True)))
        already_reported = self._wedged
        self._wedged = {key for key, reader in self._readers.items() if reader.facts and reader.facts.wedged}
        for key, gpu in gpus.items():
            if self._report and key in self._wedged - already_reported:
                self._report(DriverEvent(gpu.address, FaultKind.WEDGED, "its driver refuses every call"))
        self._samples = {gpu.address: _sample(gpu, reader, began) for gpu, reader in pairs}
        return [
            replace(_with_facts(gpu, reader), problem=gpu.problem or hangs.get(gpu.address))
            for gpu, reader in pairs
        ]

    async def release_driver(self) -> Sequence[Gpu]:
        self._samples = {}
        return [replace(self._from_sysfs(device), problem=RELEASED) for device in self._devices()]

    def _devices(self) -> list[PciDevice]:
        found = self._bus.display_devices()
        return [
            device
            for device in found
            if device.class_code in (0x0300, 0x0380) or device.device_id in ACCELERATOR_IDS
        ]

    async def repartition(self, gpu: Gpu, change: PartitionChange) -> Sequence[Gpu]:
        if change.functions is not None:
            folder = pci.folder(self._host, gpu.address)
            seconds = self._host.driver_timeout
            await self._writer.run(gpu.address, partial(sriov.provision, folder, change.functions, seconds))
        return await self.scan()

    async def bind_to_vfio(self, gpu: Gpu) -> Sequence[Gpu]:
        preferred = "xe-vfio-pci" if gpu.pci.driver == "xe" else vfio.GENERIC
        return await self._rebind(gpu, [vfio.choose_driver(self._host, gpu, preferred)])

    async def rebind_to_host(self, gpu: Gpu, driver: str | None) -> Sequence[Gpu]:
        return await self._rebind(gpu, [driver] if driver else KERNEL_DRIVERS)

    async def _rebind(self, gpu: Gpu, drivers: Sequence[str]) -> Sequence[Gpu]:
        async with self._lock:
            await self._writer.run(gpu.address, partial(vfio.rebind, self._host, gpu, drivers))
            return await self._scan(FULL_SCAN)

    def samples(self) -> Mapping[str, Sample]:
        return self._samples

    def handle_uevent(self, uevent: Mapping[str, str]) -> None:
        # The recovery method `none` only reports a reset that is already over.
        methods = [method for method in uevent.get("WEDGED", "").split(",") if method not in ("", "none")]
        address = uevent.get("DEVPATH", "").partition("/drm/")[0].rpartition("/")[2]
        if self._report and methods and address in self._samples:
            message = f"its driver has given it up as wedged, and suggests: {', '.join(methods):.100}"
            self._report(DriverEvent(address, FaultKind.WEDGED, message))

    def device_edits(self, gpu: Gpu, *, admin: bool) -> ContainerEdits:
        nodes = pci.drm_nodes(self._host, gpu.address)
        if not nodes:
            raise GpuyardError(f"/dev/dri/card<N> is missing: the driver has made none for {gpu.address}")
        # MEI is the firmware interface, so it is for administrators only.
        mei = sorted(pci.folder(self._host, gpu.address).glob("*/mei/mei[0-9]*")) if admin else []
        return ContainerEdits(nodes=(*nodes, *(pci.device_node(f"/dev/{path.name}", path) for path in mei)))

    def _from_sysfs(self, device: PciDevice) -> Gpu:
        """Describe the GPU from those sysfs files that can be read without the driver answering."""
        folder = pci.folder(self._host, device.address)
        model = MODELS.get(device.device_id)
        nodes = pci.drm_paths(self._host, device.address)
        partitioning = _partitioning(folder)
        no_driver = pci.driver_problem(device, *KERNEL_DRIVERS)
        is_virtual_function = (folder / "physfn").exists()
        return Gpu(
            VENDOR,
            device,
            type="vf" if is_virtual_function else "gpu",
            parent=(folder / "physfn").resolve().name if is_virtual_function else None,
            serial=_device_uid(folder),
            integrated=looks_integrated(device),
            product_name=model.product_name if model else None,
            architecture=model.family.architecture if model else None,
            driver_version=None if no_driver else self._driver_version(device),
            partitioning=partitioning,
            nodes=nodes,
            details={"sriov": bool(partitioning and read_int(folder / "sriov_drivers_autoprobe"))},
            problem=no_driver or self._problem(device, nodes),
        )

    def _problem(self, device: PciDevice, nodes: Sequence[str]) -> Unavailability | None:
        folder = pci.folder(self._host, device.address)
        if (folder / "survivability_mode").exists():
            return _IN_SURVIVABILITY_MODE
        if not nodes:
            return Unavailability(
                UnavailableReason.DRIVER_UNUSABLE, f"{device.driver} is bound but has made no DRM device"
            )
        if (folder / "virtfn0").exists():
            return Unavailability(
                UnavailableReason.PARTITIONED, "it has virtual functions, which are advertised in its place"
            )
        return None

    def _driver_version(self, device: PciDevice) -> str | None:
        """Return the module's version, which only an out-of-tree module has, or else the kernel's."""
        of_module = read_text(self._host.path(f"/sys/module/{device.driver}/version"))
        return of_module or read_text(self._host.path("/proc/sys/kernel/osrelease"))

    async def _read(self, gpu: Gpu, reader: GpuReader, options: ScanOptions) -> bool:
        """Identify the GPU, measure it if that is due, and return whether it answered."""
        reads = [reader.identify()]
        if self._report and gpu.responsive and (options.measuring or not reader.sample):
            reads.append(reader.measure())
        return all(await asyncio.gather(*reads))

    def _classify_hangs(self, answers: Sequence[tuple[Gpu, bool]]) -> dict[str, Unavailability]:
        """Decide whether each silent GPU or the whole driver has hung. Return the problems by address."""
        silent = {gpu.address for gpu, answered in answers if not answered}
        expected = {gpu.address for gpu, _ in answers if gpu.responsive and not gpu.parent} - self._hung
        was_hung = self._driver_hung
        self._driver_hung = len(expected) >= MIN_GPUS_TO_BLAME_DRIVER and expected <= silent
        # When the driver recovers, a scan can come between one GPU's answer and the next one's.
        self._hung = self._hung & silent if self._driver_hung or was_hung else silent
        hung = Unavailability(
            UnavailableReason.HUNG, f"its driver did not answer within {self._host.driver_timeout:g} s"
        )
        return {address: hung if address in self._hung else _NO_GPU_ANSWERS for address in silent}


def _partitioning(folder: Path) -> Partitioning | None:
    max_functions = read_int(folder / "sriov_totalvfs")
    if not max_functions:
        return None
    functions = sriov.functions(folder)
    profile = PartitionProfile("vf", id=0, memory_mib=0, slices=1, max_instances=max_functions, resources={})
    return Partitioning(
        SRIOV,
        enabled=bool(functions),
        total_slices=max_functions,
        profiles=(profile,),
        switchable=True,
        functions=functions,
    )


def _sample(gpu: Gpu, reader: GpuReader, began: float) -> Sample:
    if gpu.problem == _IN_SURVIVABILITY_MODE:
        return Sample(began, {Measure.SURVIVABILITY: 1})
    if not reader.sample:
        return Sample(0, {})
    return replace(reader.sample, values={**reader.sample.values, Measure.SURVIVABILITY: 0})


def _with_facts(gpu: Gpu, reader: GpuReader) -> Gpu:
    facts = reader.facts
    if not facts:
        return gpu
    watts = (reader.sensors.power_limit if reader.sensors else None) or facts.power_limit
    return replace(
        gpu,
        # The PCIe serial comes first, so that a kernel which adds the UID changes no GPU's serial.
        serial=facts.serial or gpu.serial,
        memory_mib=facts.memory_mib,
        memory_source=facts.memory_source,
        integrated=facts.integrated,
        firmware=facts.firmware,
        power=PowerLimits(current=round(watts or 0) or None),
    )


def _device_uid(folder: Path) -> str | None:
    """Return xe's ID for the GPU. Reading it wakes nothing. The file appears after the DRM device does."""
    text = (read_text(folder / "device_uid") or "").removeprefix("\ufeff").lower()
    match = re.fullmatch("(?:0x)?([0-9a-f]{1,16})", text)
    return f"0x{match[1]:0>16}" if match and not pci.is_placeholder(int(match[1], 16)) else None


BACKEND = IntelBackend
