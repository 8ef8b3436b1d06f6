"""Runs, with a deadline, a program that may never return from a kernel driver."""

import asyncio
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware import deadlines


@dataclass(frozen=True)
class FinishedProcess:
    status: int
    output: bytes
    errors: bytes

    @property
    def output_tail(self) -> str:
        """The end of what the program printed, on one line."""
        return " ".join((self.errors or self.output).decode(errors="replace").split())[-300:]


async def run(
    title: str, command: Sequence[str | Path], env: Mapping[str, str], seconds: float
) -> FinishedProcess:
    """Run a program to its end. At the deadline, kill it and its children. `title` names it in errors."""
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
    """Wait for the process, or raise TimeoutError.

    Its group is killed at the deadline and on cancellation.
    """
    communication = asyncio.create_task(process.communicate())
    try:
        if not await deadlines.wait([communication], seconds):
            raise TimeoutError
        output, errors = communication.result()
        return FinishedProcess(await process.wait(), output, errors or b"")
    finally:
        communication.cancel()
        if process.returncode is None:
            # A process that is asleep in the driver survives the signal, so do not wait long for it.
            with suppress(ProcessLookupError, TimeoutError):
                os.killpg(process.pid, signal.SIGKILL)
                async with asyncio.timeout(1):
                    await process.wait()
