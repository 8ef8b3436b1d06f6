"""Loads the kernel module nvidia-uvm. On a host the first CUDA program does that, but a pod cannot."""

import asyncio
import logging
import time
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware.host import Host, read_text, resolve
from gpuyard.vendors.nvidia.hardware.driver.device_nodes import UVM, is_uvm_loaded
from gpuyard.vendors.nvidia.hardware.driver.installation import Driver
from gpuyard.vendors.nvidia.hardware.smi.command import Program

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30
_MODPROBE_TIMEOUTS = 2
_PROGRAM_FOLDERS = ("/sbin", "/usr/sbin", "/bin", "/usr/bin")


class UvmLoader:
    def __init__(self, host: Host) -> None:
        self.failure: str | None = None
        """Why the module is still missing after the last attempt."""
        self._host = host
        self._modprobe = Program("modprobe", host.driver_timeout * _MODPROBE_TIMEOUTS)
        self._lock = asyncio.Lock()
        self._tried_at = float("-inf")

    async def ensure(self, driver: Driver) -> None:
        """Load the module if it is missing.

        Call this only while the driver answers, because modprobe would load the rest of the driver too.
        """
        if is_uvm_loaded(self._host):
            self.failure = None
            return
        async with self._lock:
            if time.monotonic() - self._tried_at < _RETRY_SECONDS:
                return
            try:
                await self._load(driver)
                self.failure = None
                log.info("loaded the kernel module %s", UVM)
            except GpuyardError as error:
                self.failure = f"/dev/{UVM} is missing, and its kernel module cannot be loaded: {error}"
            self._tried_at = time.monotonic()

    async def _load(self, driver: Driver) -> None:
        # The modules, their configuration and modprobe's own libraries are all in that root.
        root = driver.root if driver.is_containerized else self._host.root
        kernels_choice = read_text(self._host.path("/proc/sys/kernel/modprobe"))
        places = (kernels_choice, *(f"{folder}/modprobe" for folder in _PROGRAM_FOLDERS))
        # modprobe is run by that name and not by its link's target, because kmod acts on the name.
        program = next((place for place in places if place and resolve(root, place)), None)
        if not program:
            raise GpuyardError(f"the node has no modprobe; load {UVM} when it boots")
        environment = {"PATH": ":".join(_PROGRAM_FOLDERS)}
        await self._modprobe.run(Path(program), [UVM], environment, root=root)
        if not is_uvm_loaded(self._host):
            raise GpuyardError("modprobe did not load it; see the node's /etc/modprobe.d")
