"""The adapter for Intel GPUs on i915 and xe."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from gpuyard.api.edits import Edits
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu, Partitioning, PciDevice, Problem, Trouble
from gpuyard.vendors import pci
from gpuyard.vendors.adapter import Adapter, Metadata
from gpuyard.vendors.host import Host, read_int, read_text
from gpuyard.vendors.intel.hardware.probe import Probe, probe
from gpuyard.vendors.intel.models import ACCELERATOR_IDS, MODELS, VENDOR, VENDOR_ID


class IntelAdapter:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._bus = pci.Bus(host, VENDOR_ID)
        # One probe for each binding: it wakes the card, and a hung one must not be joined by more.
        self._probes: dict[object, Future[Probe]] = {}

    async def scan(self) -> Sequence[Gpu]:
        gpus = {
            (device, gpu.nodes, gpu.problem): gpu
            for device in self._bus.display_devices()
            if device.class_code in (0x0300, 0x0380) or device.device_id in ACCELERATOR_IDS
            for gpu in [self._from_sysfs(device)]
        }
        new = {key: self._start_probe(gpu.pci) for key, gpu in gpus.items() if key not in self._probes}
        self._probes = {key: self._probes.get(key) or new[key] for key in gpus}
        if new:
            await asyncio.wait(map(asyncio.wrap_future, new.values()), timeout=self._host.driver_timeout)
        return [self._with_probe(gpu, self._probes[key]) for key, gpu in gpus.items()]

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
        problem = pci.driver_problem(device, "i915", "xe")
        return Gpu(
            VENDOR,
            device,
            type="vf" if (folder / "physfn").exists() else "gpu",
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
            return Problem(Trouble.DRIVER_UNUSABLE, "it is in survivability mode; flash its firmware")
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

    def _start_probe(self, device: PciDevice) -> Future[Probe]:
        future: Future[Probe] = Future()

        def run() -> None:
            try:
                future.set_result(probe(self._host, device))
            except Exception as error:
                future.set_exception(error)

        # Not an executor: at exit, that would wait for a thread that is stuck in the driver.
        future.set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True).start()
        return future

    def _with_probe(self, gpu: Gpu, future: Future[Probe]) -> Gpu:
        if not future.done():
            hung = Problem(Trouble.HUNG, f"its driver did not answer within {self._host.driver_timeout:g} s")
            return replace(gpu, problem=gpu.problem or hung)
        return replace(gpu, **vars(future.result()))


ADAPTER: type[Adapter] = IntelAdapter
