"""Runs a program that may never return from a kernel driver."""

import asyncio
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.text import decode
from gpuyard.vendors.hardware import deadlines


@dataclass(frozen=True)
class FinishedProcess:
    status: int
    output: bytes
    errors: bytes

    @property
    def output_tail(self) -> str:
        """The end of what it printed, on one line."""
        return " ".join(decode(self.errors or self.output).split())[-300:]


async def run(
    title: str, command: Sequence[str | Path], env: Mapping[str, str], seconds: float
) -> FinishedProcess:
    """`title` names the program in errors. At the deadline it is killed, with any that it has started."""
    process = await start(title, command, env)
    try:
        return await finish(process, seconds)
    except TimeoutError:
        raise GpuyardError(f"{title} did not finish within {seconds:g} s") from None


async def start(
    title: str, command: Sequence[str | Path], env: Mapping[str, str], *, stderr: int = PIPE
) -> Process:
    try:
        return await asyncio.create_subprocess_exec(
            *command, env=env, stdin=DEVNULL, stdout=PIPE, stderr=stderr, start_new_session=True
        )
    except OSError as error:
        raise GpuyardError(f"cannot run {title}: {error.strerror}") from None


async def finish(process: Process, seconds: float) -> FinishedProcess:
    """It raises TimeoutError at the deadline. The process's group is killed then, and on cancellation."""
    communication = asyncio.create_task(process.communicate())
    try:
        if not await deadlines.wait([communication], seconds):
            raise TimeoutError
        output, errors = communication.result()
        return FinishedProcess(await process.wait(), output, errors or b"")
    finally:
        communication.cancel()
        if process.returncode is None:
            # One that is asleep in the driver outlives the signal, so the wait is short.
            with suppress(ProcessLookupError, TimeoutError):
                os.killpg(process.pid, signal.SIGKILL)
                async with asyncio.timeout(1):
                    await process.wait()
