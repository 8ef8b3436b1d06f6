"""Intel's part of `gpuyard selftest`, which compares gpuyard's readings with those of `xpu-smi`."""

import asyncio
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_json
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import pci_address, pci_id
from gpuyard.domain.validation_stages import StageSkipped
from gpuyard.vendors.backend import HardwareBackend
from gpuyard.vendors.hardware import child_process
from gpuyard.vendors.hardware.host import Host, read_text, resolve
from gpuyard.vendors.intel.hardware import xpu_smi
from gpuyard.vendors.selftest.bundle import Bundle
from gpuyard.vendors.selftest.inspector import Facts, Inspector, ToolReading

_PROGRAM_FOLDERS = ("/usr/bin", "/usr/local/bin", "/bin")
_SMI_TIMEOUTS = 2
_LIBRARY_MISSING = 127


class IntelInspector(Inspector):
    tool = "xpu-smi"
    # xpu-smi also asks the GPU's firmware, and it leaves out the models that it does not support.
    reads_same_interface = False
    # The kernel keeps a little of the memory for itself, which one side may count and the other not.
    memory_tolerance = 0.03

    def __init__(self, host: Host, backend: HardwareBackend) -> None:
        super().__init__(host, backend)
        self._answers: dict[str, Any] = {}

    async def query_tool(self) -> Mapping[str, ToolReading]:
        devices = {
            address: device
            for device in xpu_smi.objects((await self._ask("discovery -j")).get("device_list"))
            if (address := pci_address(str(device.get("pci_bdf_address"))))
            and re.fullmatch("[0-9]{1,3}", str(device.get("device_id")))
        }
        readings = await asyncio.gather(*map(self._ask_about, devices.values()))
        return dict(zip(devices, readings, strict=True))

    def facts(self, gpu: Gpu) -> Facts:
        return {
            "PCI device ID": pci_id(gpu.pci.device_id),
            "card node": next((node for node in gpu.nodes if node.startswith("/dev/dri/card")), None),
            "virtual function": gpu.type == "vf",
        }

    def inaccessible_reason(self, gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
        is_container = any(resolve(self._host.root, name) for name in ("/.dockerenv", "/run/.containerenv"))
        is_pod = self._host.root == Path("/") and "KUBERNETES_SERVICE_HOST" in os.environ
        if (is_container or is_pod) and gpu.nodes and not any(map(self.find_node, gpu.nodes)):
            return "this container was given none of its device nodes"
        return None

    def is_essential(self, path: str) -> bool:
        return path.startswith("/dev/dri/renderD")

    def validator_environment(self, devices: Sequence[Gpu], folder: Path) -> Mapping[str, str]:
        # If the host root is another machine's, its device numbers would open nothing here, or another GPU.
        for gpu in devices:
            for node in gpu.nodes:
                if not Path("/sys/bus/pci/devices", gpu.address, "drm", Path(node).name).exists():
                    raise StageSkipped(
                        f"the running kernel has no {node} at {gpu.address}, so no driver can be asked"
                    )
        return {}

    def record(self, bundle: Bundle) -> None:
        bundle.intel.smi = {
            arguments: xpu_smi.shareable(answer) for arguments, answer in self._answers.items()
        }
        for module in ("i915", "xe"):
            if version := read_text(self._host.path(f"/sys/module/{module}/version")):
                bundle.intel.module_versions[module] = version

    async def _ask_about(self, device: Mapping[str, Any]) -> ToolReading:
        try:
            details = await self._ask(f"discovery -d {device['device_id']} -j")
            # A virtual function has no sensors, and the tool refuses to be asked for them.
            has_sensors = device.get("device_function_type") != "virtual"
            stats = await self._ask(f"stats -d {device['device_id']} -j") if has_sensors else {}
        except GpuyardError as error:
            return ToolReading(problem=str(error))
        return xpu_smi.tool_reading({**device, **details}, stats)

    async def _ask(self, arguments: str) -> Mapping[str, Any]:
        title = f"`xpu-smi {arguments}`"
        seconds = self._host.driver_timeout * _SMI_TIMEOUTS
        ended = await child_process.run(title, [self._program(), *arguments.split()], os.environ, seconds)
        if ended.status == _LIBRARY_MISSING:
            raise StageSkipped(f"xpu-smi does not start here: {ended.output_tail}")
        if ended.status:
            raise GpuyardError(f"{title} failed: {ended.output_tail}")
        try:
            answer = load_json(ended.output)
        except ValueError as error:
            raise GpuyardError(f"the output of {title} is not JSON: {error}") from None
        if not isinstance(answer, dict) or "error" in answer:
            raise GpuyardError(f"{title} failed: {ended.output_tail}")
        self._answers[arguments] = answer
        return answer

    def _program(self) -> Path | str:
        for folder in _PROGRAM_FOLDERS:
            if path := resolve(self._host.root, f"{folder}/xpu-smi"):
                return path
        if self._host.root == Path("/") and (on_path := shutil.which("xpu-smi")):
            return on_path
        raise StageSkipped("xpu-smi is not installed, so there is nothing to compare with")


INSPECTOR = IntelInspector
