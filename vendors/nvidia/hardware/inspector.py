"""NVIDIA's part of `gpuyard selftest`."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.pci import pci_id
from gpuyard.domain.text import decode
from gpuyard.domain.validation_stages import StageSkipped
from gpuyard.vendors.hardware import child_process
from gpuyard.vendors.hardware.host import Host, list_names, read_text, resolve
from gpuyard.vendors.nvidia.hardware.backend import NvidiaBackend
from gpuyard.vendors.nvidia.hardware.capture.parser import Capture, parse_capture
from gpuyard.vendors.nvidia.hardware.driver.device_nodes import is_uvm_loaded
from gpuyard.vendors.nvidia.hardware.driver.installation import find_driver
from gpuyard.vendors.nvidia.hardware.smi.command import smi_invocation
from gpuyard.vendors.selftest.bundle import Bundle, RecordedNvidia
from gpuyard.vendors.selftest.inspector import Facts, ToolReading

_SMI_TIMEOUTS = 2
_CARD_NODE = re.compile("nvidia[0-9]+")


class NvidiaInspector:
    tool = "nvidia-smi"
    reads_same_interface = True
    memory_tolerance = 0.0

    def __init__(self, host: Host, adapter: NvidiaBackend) -> None:
        self._host = host
        self._adapter = adapter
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
        """On a host NVML also leaves out a card that failed to start, but that one has a device node."""
        if not (gpu.problem and gpu.problem.kind is UnavailableReason.DRIVER_UNUSABLE):
            return None
        if not (read := {Path(other.nodes[0]).name for other in gpus if other.nodes}):
            return None
        if gpu.problem.message.endswith("Insufficient Permissions"):
            return "this process may not open it"
        if not gpu.problem.message.endswith("Not Found"):
            return None
        nodes = {name for root in self._roots for name in list_names(root / "dev")}
        information = read_text(self._host.path(f"/proc/driver/nvidia/gpus/{gpu.address}/information"))
        if minor := re.search(r"Device Minor:\s*([0-9]+)", information or ""):
            has_node = f"nvidia{minor[1]}" in nodes
        else:
            has_node = any(map(_CARD_NODE.fullmatch, nodes - read))
        return None if has_node else "it has no device node here, as in a container that was not given it"

    def find_node(self, path: str) -> Path | None:
        return next(filter(None, (resolve(root, path) for root in self._roots)), None)

    def is_essential(self, path: str) -> bool:
        """The driver makes the others, for displays and MIG, only when a program first needs them."""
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
        driver, readings = self._adapter.readings()
        bundle.nvidia = RecordedNvidia(
            driver=driver, uvm_loaded=is_uvm_loaded(self._host), smi=self._shareable_output
        )
        with suppress(GpuyardError):
            bundle.nvidia.files = sorted(find_driver(self._host).by_file_name())
        for card in bundle.cards:
            if isinstance(reading := readings.get(card.address), Unavailability):
                card.nvml_problem = reading
            else:
                card.nvml = reading

    async def _capture(self) -> Capture:
        """nvidia-smi exits with an error if one card is lost, and may still report on the others."""
        program, environment = smi_invocation(find_driver(self._host))
        seconds = self._host.driver_timeout * _SMI_TIMEOUTS
        ended = await child_process.run("nvidia-smi", [program, "-q", "-x"], environment, seconds)
        try:
            capture = parse_capture(ended.errors + ended.output)
        except GpuyardError as error:
            # Its XML may name a tenant's process, so only what it wrote apart from that is quoted.
            said = " ".join(decode(ended.errors + ended.output).partition("<")[0].split())[:300]
            reason = said if said and ended.status else f"its output cannot be read: {error}"
            raise GpuyardError(f"`nvidia-smi -q -x` failed: {reason}") from None
        if ended.status and all(gpu.responsive for gpu in capture.gpus()):
            raise GpuyardError(f"`nvidia-smi -q -x` ended with status {ended.status}")
        return capture


INSPECTOR = NvidiaInspector
