"""Runs the host's programs with a deadline, above all `nvidia-smi`."""

import asyncio
import os
import re
from asyncio.subprocess import STDOUT
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware import child_process
from gpuyard.vendors.nvidia.hardware.driver.installation import Driver
from gpuyard.vendors.nvidia.hardware.smi import launcher

_REFUSAL = re.compile(r"not supported|^failed to set", re.IGNORECASE | re.MULTILINE)


class Program:
    """Runs one program with a deadline, for one caller at a time."""

    def __init__(self, name: str, seconds: float) -> None:
        self._name = name
        self._seconds = seconds
        self._process: asyncio.subprocess.Process | None = None

    async def run(
        self,
        path: Path,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        *,
        root: Path | None = None,
        run_folders: Mapping[str, Path | None] | None = None,
    ) -> str:
        """Run the program and return its output. See `launcher.command` for `root` and `run_folders`."""
        # A process that is asleep in the kernel driver survives SIGKILL. Do not start another beside it.
        if self._process and self._process.returncode is None:
            raise GpuyardError(f"an earlier {self._name} has not ended")
        command = [str(path), *arguments]
        if root or run_folders:
            command = launcher.command(command, environment, root=root, run_folders=run_folders)
            environment = os.environ
        self._process = await child_process.start(str(path), command, environment, stderr=STDOUT)
        try:
            ended = await child_process.finish(self._process, self._seconds)
        except TimeoutError:
            raise GpuyardError(f"{self._name} did not answer within {self._seconds:g} s") from None
        if ended.status:
            raise self.failure(arguments, ended.output.decode(errors="replace"))
        return ended.output.decode(errors="replace")

    def failure(self, arguments: Sequence[str], output: str) -> GpuyardError:
        return GpuyardError(f"`{self._name} {' '.join(arguments)}` failed: {' '.join(output.split()):.300}")


class Smi:
    """Runs nvidia-smi, for one caller at a time.

    `sockets` gives the folder of each NVIDIA daemon that nvidia-smi is to reach, or None to hide that daemon.
    """

    def __init__(self, seconds: float) -> None:
        self._program = Program("nvidia-smi", seconds)

    async def run(
        self, driver: Driver, *arguments: str, sockets: Mapping[str, Path | None] | None = None
    ) -> str:
        path, environment = smi_invocation(driver)
        elsewhere = {
            name: folder for name, folder in (sockets or {}).items() if not _is_in_place(name, folder)
        }
        return await self._program.run(path, arguments, environment, run_folders=elsewhere)

    async def change(
        self, driver: Driver, *arguments: str, sockets: Mapping[str, Path | None] | None = None
    ) -> str:
        """Run a command that changes a GPU. Its output is checked, as a refusal also exits with 0."""
        output = await self.run(driver, *arguments, sockets=sockets)
        if _REFUSAL.search(output):
            raise self._program.failure(arguments, output)
        return output

    async def query(
        self, driver: Driver, gpu: str, field: str, sockets: Mapping[str, Path | None] | None = None
    ) -> str:
        arguments = "-i", gpu, f"--query-gpu={field}", "--format=csv,noheader"
        # The loader's and NVML's warnings come before the value.
        return (await self.run(driver, *arguments, sockets=sockets)).strip().rpartition("\n")[2]


def smi_invocation(driver: Driver) -> tuple[Path, dict[str, str]]:
    """Return the driver's nvidia-smi, and the environment in which it finds that driver's NVML."""
    path = driver.smi()
    if not path:
        raise GpuyardError("nvidia-smi is not installed with the driver")
    # LD_LIBRARY_PATH would not do, since a driver container's folder has its own glibc too.
    return path, {"PATH": os.defpath, "LD_PRELOAD": str(driver.nvml)}


def _is_in_place(daemon: str, folder: Path | None) -> bool:
    try:
        return (launcher.RUN / daemon).samefile(folder) if folder else not (launcher.RUN / daemon).exists()
    except OSError:
        return False
