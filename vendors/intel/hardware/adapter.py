"""The adapter for Intel GPUs on i915 and xe."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from gpuyard.api.edits import Edits
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu, Partitioning, PciDevice, Problem, Trouble
from gpuyard.api.health import FaultKind, Incident
from gpuyard.api.telemetry import Measure, Sample
from gpuyard.vendors import pci
from gpuyard.vendors.adapter import Adapter, Metadata, Reporter
from gpuyard.vendors.host import Host, read_int, read_text
from gpuyard.vendors.intel.hardware.probe import Probe, probe
from gpuyard.vendors.intel.hardware.sensors import Sensors
from gpuyard.vendors.intel.models import ACCELERATOR_IDS, MODELS, VENDOR, VENDOR_ID

T = TypeVar("T")

_SURVIVING = Problem(Trouble.DRIVER_UNUSABLE, "it is in survivability mode; flash its firmware")


class IntelAdapter:
    def __init__(self, host: Host, report: Reporter | None = None) -> None:
        self._host = host
        self._report = report
        self._bus = pci.Bus(host, VENDOR_ID)
        # One probe for each binding: it wakes the card, and a hung one must not be joined by more.
        self._probes: dict[object, Future[Probe]] = {}
        self._wedged: set[object] = set()
        self._sensors: dict[object, Sensors] = {}
        self._measuring: dict[object, Future[Sample]] = {}
        self._samples: dict[str, Sample] = {}

    async def scan(self) -> Sequence[Gpu]:
        gpus = {
            (device, gpu.nodes, gpu.problem): gpu
            for device in self._bus.display_devices()
            if device.class_code in (0x0300, 0x0380) or device.device_id in ACCELERATOR_IDS
            for gpu in [self._from_sysfs(device)]
        }
        began = time.monotonic()
        new = {k: _apart(partial(probe, self._host, g.pci)) for k, g in gpus.items() if k not in self._probes}
        self._probes = {key: self._probes.get(key) or new[key] for key in gpus}
        await self._wait([*new.values(), *self._measure(gpus)])
        told, self._wedged = (
            self._wedged,
            {k for k, f in self._probes.items() if f.done() and f.result().wedged},
        )
        for key, gpu in gpus.items():
            if self._report and key in self._wedged - told:
                self._report(Incident(gpu.address, FaultKind.WEDGED, "its driver refuses every call"))
        self._samples = {gpu.address: self._sample(key, gpu, began) for key, gpu in gpus.items()}
        return [self._with_probe(key, gpu) for key, gpu in gpus.items()]

    def samples(self) -> Mapping[str, Sample]:
        return self._samples

    def notice(self, uevent: Mapping[str, str]) -> None:
        # `none` only tells of a reset that is over.
        methods = [method for method in uevent.get("WEDGED", "").split(",") if method not in ("", "none")]
        address = uevent.get("DEVPATH", "").partition("/drm/")[0].rpartition("/")[2]
        if self._report and methods and address in self._samples:
            message = f"its driver has given it up as wedged, and suggests: {', '.join(methods):.100}"
            self._report(Incident(address, FaultKind.WEDGED, message))

    def shared_edits(self) -> Edits:
        """The workload's image brings its own user-space driver."""
        return Edits()

    def device_edits(self, gpu: Gpu, *, admin: bool) -> Edits:
        nodes = pci.drm_nodes(self._host, gpu.address)
        if not nodes:
            raise GpuyardError(f"/dev/dri/card<N> is missing: the driver has made none for {gpu.address}")
        # MEI is the firmware interface, so it is for administrators only.
        mei = sorted(pci.folder(self._host, gpu.address).glob("*/mei/mei[0-9]*")) if admin else []
        return Edits(nodes=(*nodes, *(pci.device_node(f"/dev/{path.name}", path) for path in mei)))

    async def metadata(self, gpus: Sequence[Gpu]) -> Metadata | None:
        return None

    async def close(self) -> None:
        """Nothing is kept open between scans."""

    def _from_sysfs(self, device: PciDevice) -> Gpu:
        folder, model = pci.folder(self._host, device.address), MODELS.get(device.device_id)
        nodes = pci.drm_paths(self._host, device.address)
        functions = read_int(folder / "sriov_totalvfs")
        sriov = functions and read_int(folder / "sriov_drivers_autoprobe")
        partitioning = functions and Partitioning("SR-IOV", (folder / "virtfn0").exists(), False, functions)
        problem, is_function = pci.driver_problem(device, "i915", "xe"), (folder / "physfn").exists()
        return Gpu(
            VENDOR,
            device,
            type="vf" if is_function else "gpu",
            parent=(folder / "physfn").resolve().name if is_function else None,
            product_name=model.product_name if model else None,
            architecture=model.family.architecture if model else None,
            driver_version=None if problem else self._driver_version(device),
            partitioning=partitioning or None,
            nodes=nodes,
            details={"sriov": bool(sriov)},
            problem=problem or self._problem(device, nodes),
        )

    def _problem(self, device: PciDevice, nodes: Sequence[str]) -> Problem | None:
        folder = pci.folder(self._host, device.address)
        if (folder / "survivability_mode").exists():
            return _SURVIVING
        if not nodes:
            return Problem(Trouble.DRIVER_UNUSABLE, f"{device.driver} is bound but has made no DRM device")
        # Not sriov_numvfs: reading that waits for the device's lock, which a wedged driver holds.
        if (folder / "virtfn0").exists():
            return Problem(Trouble.PARTITIONED, "it has virtual functions, which are offered in its place")
        return None

    def _driver_version(self, device: PciDevice) -> str | None:
        """Only an out-of-tree module has a version of its own."""
        own = read_text(self._host.path(f"/sys/module/{device.driver}/version"))
        return own or read_text(self._host.path("/proc/sys/kernel/osrelease"))

    def _measure(self, gpus: Mapping[Any, Gpu]) -> list[Future[Sample]]:
        """Those that have begun. A card whose last reading has not come back is not asked again."""
        answering = {key: gpu.pci for key, gpu in gpus.items() if gpu.answers and self._report}
        self._sensors = {
            key: self._sensors.get(key) or Sensors(pci.folder(self._host, device.address), device.driver)
            for key, device in answering.items()
        }
        stuck = {key: future for key, future in self._measuring.items() if key in gpus and not future.done()}
        begun = {key: _apart(sensors.read) for key, sensors in self._sensors.items() if key not in stuck}
        self._measuring = stuck | begun
        return list(begun.values())

    async def _wait(self, futures: Collection[Future[Any]]) -> None:
        if futures:
            await asyncio.wait(map(asyncio.wrap_future, futures), timeout=self._host.driver_timeout)

    def _sample(self, key: object, gpu: Gpu, began: float) -> Sample:
        if gpu.problem == _SURVIVING:
            return Sample(began, {Measure.SURVIVABILITY: 1})
        if not ((future := self._measuring.get(key)) and future.done()):
            return Sample(0, {})
        return replace(sample := future.result(), values={**sample.values, Measure.SURVIVABILITY: 0})

    def _with_probe(self, key: object, gpu: Gpu) -> Gpu:
        probed, measured = self._probes[key], self._measuring.get(key)
        if probed.done():
            gpu = replace(
                gpu, **{name: fact for name, fact in vars(probed.result()).items() if name != "wedged"}
            )
        if probed.done() and (not measured or measured.done()):
            return gpu
        hung = Problem(Trouble.HUNG, f"its driver did not answer within {self._host.driver_timeout:g} s")
        return replace(gpu, problem=gpu.problem or hung)


def _apart(work: Callable[[], T]) -> Future[T]:
    """Not in an executor: at exit, that would wait for a thread that is stuck in the driver."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return future


ADAPTER: type[Adapter] = IntelAdapter
