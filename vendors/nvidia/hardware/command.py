"""Runs `nvidia-smi`, for what NVML does not offer."""

import asyncio
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from contextlib import suppress

from gpuyard.api.errors import GpuyardError
from gpuyard.api.text import decode
from gpuyard.vendors.nvidia.hardware.driver import Driver


class Smi:
    """For one caller at a time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._process: asyncio.subprocess.Process | None = None

    async def run(self, driver: Driver, *arguments: str) -> str:
        if not (program := driver.smi()):
            raise GpuyardError("nvidia-smi is not installed with the driver")
        # One that is asleep in the kernel driver outlives SIGKILL, and is not joined by more.
        if self._process and self._process.returncode is None:
            raise GpuyardError("an earlier nvidia-smi has not ended")
        # Not LD_LIBRARY_PATH: a driver container's folder has its own glibc too.
        environment = {"PATH": os.defpath, "LD_PRELOAD": str(driver.nvml)}
        try:
            self._process = process = await asyncio.create_subprocess_exec(
                program,
                *arguments,
                env=environment,
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise GpuyardError(f"cannot run {program}: {error.strerror}") from None
        try:
            async with asyncio.timeout(self._seconds):
                output, _ = await process.communicate()
        except TimeoutError:
            raise GpuyardError(f"nvidia-smi did not answer within {self._seconds:g} s") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            said = " ".join(decode(output).split())
            raise GpuyardError(f"`nvidia-smi {' '.join(arguments)}` failed: {said:.300}")
        return decode(output)
