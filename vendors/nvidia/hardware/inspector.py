"""NVIDIA's part of `gpuyard selftest`, which compares gpuyard's readings with those of `nvidia-smi`."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.pci import pci_id
from gpuyard.domain.validation_stages import StageSkipped
from gpuyard.vendors.hardware import child_process
from gpuyard.vendors.hardware.host import Host, list_names, read_text, resolve
from gpuyard.vendors.nvidia.hardware.backend import NvidiaBackend
from gpuyard.vendors.nvidia.hardware.capture.parser import Capture, parse_capture
from gpuyard.vendors.nvidia.hardware.driver.device_nodes import is_uvm_loaded
from gpuyard.vendors.nvidia.hardware.driver.installation import find_driver
from gpuyard.vendors.nvidia.hardware.smi.command import smi_invocation
from gpuyard.vendors.selftest.bundle import Bundle, RecordedNvidia
from gpuyard.vendors.selftest.inspector import Facts, Inspector, ToolReading

_SMI_TIMEOUTS = 2
_NVML_NO_PERMISSION = 4
_NVML_NOT_FOUND = 6
_GPU_NODE = re.compile("nvidia[0-9]+")


class NvidiaInspector(Inspector):
    tool = "nvidia-smi"
    reads_same_interface = True

    def __init__(self, host: Host, backend: NvidiaBackend) -> None:
        super().__init__(host, backend)
        self._backend = backend
        self._shareable_output: str | None = None
        # A driver container makes the device nodes in its own root.
        self._roots = [host.root]
        with suppress(GpuyardError):
            self._roots.append(find_driver(host).root)

    async def query_tool(self) -> Mapping[str, ToolReading]:
        try:
            capture = await self._capture()
        except GpuyardError as error:
            self._shareable_output = str(error)
            raise
        self._shareable_output = capture.document.shareable_text()
        return {
            gpu.address: ToolReading(self.facts(gpu), gpu.memory_mib, capture.values[gpu.address])
            if gpu.responsive
            else ToolReading(problem=gpu.problem.message if gpu.problem else None)
            for gpu in capture.gpus()
        }

    def facts(self, gpu: Gpu) -> Facts:
        mig = gpu.partitioning
        devices = [
            f"{part.ids[0]}/{part.ids[1]} with {part.profile.memory_mib} MiB"
            for part in gpu.partitions
            if len(part.ids) > 1
        ]
        return {
            "product name": gpu.product_name,
            "UUID": gpu.uuid,
            "serial": gpu.serial,
            "chassis serial": gpu.chassis_serial,
            "device node": next(iter(gpu.nodes), None),
            "PCI device ID": pci_id(gpu.pci.device_id),
            "PCI subsystem vendor ID": pci_id(gpu.pci.subsystem_vendor_id),
            "PCI subsystem device ID": pci_id(gpu.pci.subsystem_device_id),
            "architecture": gpu.architecture,
            "brand": gpu.details.get("brand"),
            "addressing mode": gpu.details.get("addressingMode"),
            "driver version": gpu.driver_version,
            "CUDA version": gpu.compute_api_version,
            "vGPU guest": bool(gpu.virtual),
            "fabric clique": gpu.fabric_clique,
            "MIG enabled": mig and mig.enabled,
            "MIG change pending": mig and mig.changing,
            "MIG devices": mig and (", ".join(sorted(devices)) or "none"),
            "lowest power limit": gpu.power.least,
            "highest power limit": gpu.power.most,
            "requested power limit": gpu.power.current,
            **{f"{part} version": version for part, version in gpu.firmware.items()},
        }

    def inaccessible_reason(self, gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
        """Tell a GPU that this container was not given from one that failed to start.

        NVML leaves both out, but the one that failed has a device node.
        """
        if not (gpu.problem and gpu.problem.kind is UnavailableReason.DRIVER_UNUSABLE):
            return None
        if not (read := {Path(other.nodes[0]).name for other in gpus if other.nodes}):
            return None
        code = self._backend.nvml_error_code(gpu.address)
        if code == _NVML_NO_PERMISSION:
            return "this process may not open it"
        if code != _NVML_NOT_FOUND:
            return None
        nodes = {name for root in self._roots for name in list_names(root / "dev")}
        information = read_text(self._host.path(f"/proc/driver/nvidia/gpus/{gpu.address}/information"))
        if minor := re.search(r"Device Minor:\s*([0-9]+)", information or ""):
            has_node = f"nvidia{minor[1]}" in nodes
        else:
            has_node = any(map(_GPU_NODE.fullmatch, nodes - read))
        return None if has_node else "it has no device node here, as in a container that was not given it"

    def find_node(self, path: str) -> Path | None:
        return next(filter(None, (resolve(root, path) for root in self._roots)), None)

    def is_essential(self, path: str) -> bool:
        """The driver creates its other nodes, for displays and MIG, only when a program first needs them."""
        return bool(re.fullmatch(r"/dev/nvidia([0-9]+|ctl|-uvm|-uvm-tools)", path))

    def validator_environment(self, devices: Sequence[Gpu], folder: Path) -> Mapping[str, str]:
        if not is_uvm_loaded(self._host):
            raise StageSkipped("CUDA would load the module nvidia-uvm, and the selftest loads none")
        # The folder has links to the driver's files alone, since a driver container has its own glibc too.
        for name, path in find_driver(self._host).by_file_name().items():
            (folder / name).symlink_to(path)
        uuids = [device.partition.uuid if device.partition else device.uuid for device in devices]
        return {
            "PATH": f"{folder}:{os.defpath}",
            "LD_LIBRARY_PATH": ":".join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH")))),
            # The driver would keep the compiled kernel in the user's home folder.
            "CUDA_CACHE_DISABLE": "1",
            **({"CUDA_VISIBLE_DEVICES": ",".join(filter(None, uuids))} if all(uuids) else {}),
        }

    def record(self, bundle: Bundle) -> None:
        driver, readings = self._backend.readings()
        bundle.nvidia = RecordedNvidia(
            driver=driver, uvm_loaded=is_uvm_loaded(self._host), smi=self._shareable_output
        )
        with suppress(GpuyardError):
            bundle.nvidia.files = sorted(find_driver(self._host).by_file_name())
        for recorded in bundle.cards:
            reading = readings.get(recorded.address)
            if isinstance(reading, Unavailability):
                recorded.nvml_problem = reading
            else:
                recorded.nvml = reading

    async def _capture(self) -> Capture:
        """Run `nvidia-smi -q -x`.

        It exits with an error if one GPU is lost, and may still report the others.
        """
        program, environment = smi_invocation(find_driver(self._host))
        seconds = self._host.driver_timeout * _SMI_TIMEOUTS
        ended = await child_process.run("nvidia-smi", [program, "-q", "-x"], environment, seconds)
        try:
            capture = parse_capture(ended.errors + ended.output)
        except GpuyardError as error:
            # The XML may name a workload's process, so only the text before it is quoted.
            said = " ".join((ended.errors + ended.output).decode(errors="replace").partition("<")[0].split())[
                :300
            ]
            reason = said if said and ended.status else f"its output cannot be read: {error}"
            raise GpuyardError(f"`nvidia-smi -q -x` failed: {reason}") from None
        if ended.status and all(gpu.responsive for gpu in capture.gpus()):
            raise GpuyardError(f"`nvidia-smi -q -x` ended with status {ended.status}")
        return capture


INSPECTOR = NvidiaInspector
