"""The agent's handle on one NVML child process. Every call has a deadline."""

import asyncio
import json
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuyard.api.gpu import Change, Problem, Trouble
from gpuyard.api.telemetry import Sample
from gpuyard.vendors.host import Host
from gpuyard.vendors.nvidia.readings import CardReading, DriverReading

# Without persistence mode, starting NVML brings up every GPU in turn.
_OPEN_TIMEOUTS = 6
# Walking the instances of a busy card can take 10 s.
_MIG_TIMEOUTS = 3
_MAX_UNKILLABLE = 2
_DOING = {"open": "start", "read": "read it", "change": "partition it"}


class NvmlFailure(Exception):
    def __init__(self, kind: Trouble, message: str) -> None:
        self.problem = Problem(kind, message)

    @property
    def fatal(self) -> bool:
        """Whether it cost the process."""
        return self.problem.kind is Trouble.HUNG or isinstance(self, NvmlCrash)


class NvmlCrash(NvmlFailure):
    pass


class Worker:
    """Starts its process when first needed, and again after `stop`, a hang or a crash."""

    def __init__(
        self, host: Host, library: Path, killed: dict[Process, float], xids: int | None = None
    ) -> None:
        """With `xids`, a pipe to write them to, it measures too."""
        self.samples: dict[str, Sample] = {}
        self._pipes = () if xids is None else (xids,)
        self._host = host
        self._library = library
        self._killed = killed
        self._process: Process | None = None
        self._driver = DriverReading()
        self._cards: dict[str, CardReading] = {}

    async def open(self) -> DriverReading:
        if self._process and self._process.returncode is None:
            return self._driver
        # A process asleep in the kernel driver outlives SIGKILL. More would only pile up behind it.
        for process in [process for process in self._killed if process.returncode is not None]:
            del self._killed[process]
        long_ago = time.monotonic() - self._host.driver_timeout  # Even a normal exit may take seconds.
        if sum(killed < long_ago for killed in self._killed.values()) >= _MAX_UNKILLABLE:
            raise NvmlFailure(Trouble.HUNG, "NVML is stuck in the kernel driver; the node needs a reboot")
        arguments = map(str, (self._library, self._host.path("/proc"), *self._pipes))
        try:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.nvml", *arguments),
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,
                pass_fds=self._pipes,
                start_new_session=True,
            )
        except OSError as error:
            raise NvmlFailure(Trouble.DRIVER_UNUSABLE, f"cannot start the NVML process: {error}") from None
        try:
            self._driver = DriverReading(
                **await self._ask("open", self._host.driver_timeout * _OPEN_TIMEOUTS)
            )
        except NvmlFailure:
            await self.stop()
            raise
        return self._driver

    async def read(self, address: str, *, measuring: bool = True) -> CardReading:
        began = time.monotonic()
        slow = address in self._cards and self._cards[address].instances
        answer = await self._ask(
            "read",
            self._host.driver_timeout * (_MIG_TIMEOUTS if slow else 1),
            address=address,
            measuring=measuring,
        )
        if answer["card"]:
            self._cards[address] = CardReading.from_json(answer["card"])
        if measuring:
            self.samples[address] = Sample(began, answer["values"])
        return self._cards[address]

    async def change(self, address: str, change: Change) -> None:
        """The card has been read by this process."""
        steps = {
            "destroy": [(*partition.key, partition.uuid) for partition in change.destroy],
            "enabled": change.enabled,
            "create": [(*p.key, p.profile.size, p.profile.slices) for p in change.create],
        }
        await self._ask("change", self._host.driver_timeout * _MIG_TIMEOUTS, address=address, change=steps)

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process and process.returncode is None:
            self._killed[process] = time.monotonic()
            with suppress(ProcessLookupError, TimeoutError):
                process.kill()
                async with asyncio.timeout(1):
                    await process.wait()

    async def _ask(self, method: str, seconds: float, **arguments: object) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout, "open() comes first"  # noqa: PT018
        process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
        try:
            async with asyncio.timeout(seconds):
                line = await process.stdout.readline()
        except TimeoutError:
            await self.stop()
            raise NvmlFailure(Trouble.HUNG, f"NVML did not answer within {seconds:g} s") from None
        if not line.endswith(b"\n"):
            await self.stop()
            raise NvmlCrash(Trouble.DRIVER_UNUSABLE, "the NVML process died")
        answer = json.loads(line)
        if "error" in answer:
            kind = Trouble.LOST if answer["lost"] else Trouble.DRIVER_UNUSABLE
            raise NvmlFailure(kind, f"NVML cannot {_DOING[method]}: {answer['error']}")
        return answer["reading"]
