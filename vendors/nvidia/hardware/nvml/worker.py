"""Starts one NVML child process and sends it requests, each with a deadline."""

import asyncio
import json
import socket
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from gpuyard.domain.gpu import Unavailability, UnavailableReason
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.vendors.hardware import deadlines
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.profile.readings import DriverReading, GpuReading

# These two are multiples of the driver's timeout. Without persistence mode, starting NVML brings up every GPU
# in turn.
_OPEN_TIMEOUTS = 6
# Walking the instances of a busy GPU can take 10 s.
_MIG_TIMEOUTS = 3
# A process that is asleep in the kernel driver survives SIGKILL. More would only pile up behind it.
_MAX_UNKILLABLE_FOR_ONE_CAUSE = 2
_MAX_UNKILLABLE = 8
_DOING = {"open": "start", "read": "read it", "change": "partition it"}
_DIED = "the NVML process died"


class NvmlFailure(Exception):
    def __init__(self, kind: UnavailableReason, message: str, code: int | None = None) -> None:
        self.problem = Unavailability(kind, message)
        self.code = code
        """NVML's error code, if one of its calls returned an error."""

    @property
    def fatal(self) -> bool:
        """Whether the failure ended the process."""
        return isinstance(self, NvmlHang | NvmlCrash)


class NvmlHang(NvmlFailure):
    """A call did not return in time, and the process was killed."""


class NvmlCrash(NvmlFailure):
    """The process died during a call."""


class NvmlInterruption(NvmlCrash):
    """The agent ended the process because of another call, so this says nothing about the GPU."""


class KilledProcess(NamedTuple):
    time: float
    hung_gpu: str | None
    """The address of the GPU that the process was asked about, if it was killed for not answering."""


@dataclass
class _Channel:
    """Carries one request at a time to one thread of the process."""

    process: Process
    questions: asyncio.StreamWriter
    answers: asyncio.StreamReader
    readings: dict[str, GpuReading] = field(default_factory=dict)
    """The last reading of each GPU. The process sends a reading only when it has changed."""


class Worker:
    """Starts its process when that is first needed, and again after `stop`, a hang or a crash.

    A scan's call and an urgent call, which is a prepare's, may be under way together. They go to two
    threads and not to two processes, because the driver may refuse a change while another client is attached.
    """

    def __init__(
        self,
        host: Host,
        library: Path,
        killed: dict[Process, KilledProcess],
        samples: dict[str, Sample],
        xids: int | None = None,
    ) -> None:
        """Samples are stored in `samples`. If `xids` is a pipe, the process writes Xids to it."""
        self._samples = samples
        self._pipes = () if xids is None else (xids,)
        self._host = host
        self._library = library
        self._killed = killed
        self._opening = asyncio.Lock()
        self._scans: _Channel | None = None
        self._urgent: _Channel | None = None
        self._driver: DriverReading | None = None
        self._partitioned: set[str] = set()
        self._changed_at = float("-inf")
        """When the last change of partitions ended. It is infinite while one is under way."""

    async def open(self) -> DriverReading:
        async with self._opening:
            if not (self._driver and self._scans and self._scans.process.returncode is None):
                await self.stop()
                channel = await self._start()
                try:
                    answer = await self._request(channel, "open", self._host.driver_timeout * _OPEN_TIMEOUTS)
                except NvmlFailure:
                    await self.stop()
                    raise
                self._driver = DriverReading(**answer)
            return self._driver

    async def read(
        self, address: str, *, urgent: bool = False, measuring: bool = True, walking: bool = False
    ) -> GpuReading:
        """Read one GPU. With `walking`, look at every MIG device even if the instances seem unchanged."""
        if sum(kill.hung_gpu == address for kill in self._still_alive()) >= _MAX_UNKILLABLE_FOR_ONE_CAUSE:
            raise NvmlHang(UnavailableReason.HUNG, "NVML's calls for it are stuck in the kernel driver")
        began = time.monotonic()
        channel = self._channel(urgent=urgent)
        seconds = self._host.driver_timeout * (_MIG_TIMEOUTS if address in self._partitioned else 1)
        answer = await self._request(
            channel, "read", seconds, address=address, measuring=measuring, walking=walking
        )
        if answer["gpu"]:
            reading = GpuReading.from_json(answer["gpu"])
            channel.readings[address] = reading
            if reading.mig_enabled:
                self._partitioned.add(address)
            else:
                self._partitioned.discard(address)
        if measuring:
            instances = {int(number): values for number, values in answer["instances"].items()}
            sample = Sample(began, answer["values"], partitions=instances)
            self._samples[address] = _with_link_throughput(sample, self._samples.get(address))
        return channel.readings[address]

    async def change(self, address: str, change: PartitionChange) -> None:
        steps = {
            "destroy": [(*partition.key, partition.uuid) for partition in change.destroy],
            "enabled": change.enabled,
            "create": [(*part.key, part.profile.size, part.profile.slices) for part in change.create],
        }
        channel = self._channel(urgent=True)
        seconds = self._host.driver_timeout * _MIG_TIMEOUTS
        self._changed_at = float("inf")
        try:
            await self._request(channel, "change", seconds, address=address, change=steps)
        finally:
            self._changed_at = time.monotonic()
            # A new instance may get the ID of a destroyed one, and must not show that one's figures.
            if sample := self._samples.get(address):
                gone = {partition.ids[0] for partition in change.destroy if partition.ids}
                kept = {number: values for number, values in sample.partitions.items() if number not in gone}
                self._samples[address] = replace(sample, partitions=kept)

    async def stop(self) -> None:
        if self._scans:
            await self._end(self._scans.process)

    def _still_alive(self) -> list[KilledProcess]:
        for process in [process for process in self._killed if process.returncode is not None]:
            del self._killed[process]
        return list(self._killed.values())

    async def _start(self) -> _Channel:
        long_ago = time.monotonic() - self._host.driver_timeout  # Even a normal exit may take seconds.
        stuck = [kill.hung_gpu for kill in self._still_alive() if kill.time < long_ago]
        # Processes that are stuck on one GPU must not keep the other GPUs from being read.
        if stuck.count(None) >= _MAX_UNKILLABLE_FOR_ONE_CAUSE or len(stuck) >= _MAX_UNKILLABLE:
            raise NvmlHang(
                UnavailableReason.DRIVER_HUNG, "NVML is stuck in the kernel driver; the node needs a reboot"
            )
        ours, theirs = socket.socketpair()
        with theirs:
            answers, questions = await asyncio.open_unix_connection(sock=ours)
            descriptors = theirs.fileno(), *self._pipes
            arguments = map(str, (self._library, self._host.path("/proc"), *descriptors))
            try:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", f"{__package__}.child.main", *arguments),
                    stdin=PIPE,
                    stdout=PIPE,
                    stderr=DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
            except BaseException as error:
                questions.close()
                if isinstance(error, OSError):
                    raise NvmlFailure(
                        UnavailableReason.DRIVER_UNUSABLE, f"cannot start the NVML process: {error}"
                    ) from None
                raise
        assert process.stdin and process.stdout, "both are pipes"  # noqa: PT018
        self._scans = _Channel(process, process.stdin, process.stdout)
        self._urgent = _Channel(process, questions, answers)
        return self._scans

    def _channel(self, *, urgent: bool) -> _Channel:
        """Return a channel, or raise if a hang on the other channel has ended the process since `open`."""
        if self._driver and (channel := self._urgent if urgent else self._scans):
            return channel
        raise NvmlInterruption(UnavailableReason.DRIVER_UNUSABLE, _DIED)

    def _kill(self, process: Process, hung_gpu: str | None = None) -> None:
        """Kill this process. The other channel's caller may already have started the next one."""
        if self._urgent and self._urgent.process is process:
            self._urgent.questions.close()
            self._scans = self._urgent = self._driver = None
        if process.returncode is None:
            self._killed.setdefault(process, KilledProcess(time.monotonic(), hung_gpu))
            with suppress(ProcessLookupError):
                process.kill()

    async def _end(self, process: Process, hung_gpu: str | None = None) -> None:
        self._kill(process, hung_gpu)
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await process.wait()

    async def _request(self, channel: _Channel, method: str, seconds: float, **arguments: Any) -> Any:
        began = time.monotonic()
        channel.questions.write(json.dumps([method, arguments]).encode() + b"\n")
        try:
            line = await _next_line(channel, seconds)
            # A change holds the kernel driver's lock, and a scan that waited behind it has found no hang.
            if line is None and channel is self._scans and self._changed_at > began:
                line = await _next_line(channel, self._host.driver_timeout * _MIG_TIMEOUTS)
        except asyncio.CancelledError:
            self._kill(channel.process)  # Its late answer would be taken for that of the next request.
            raise
        if line is None:
            address = arguments.get("address")
            await self._end(channel.process, address)
            kind = UnavailableReason.HUNG if address else UnavailableReason.DRIVER_HUNG
            raise NvmlHang(kind, f"NVML did not {'answer' if address else 'start'} within {seconds:g} s")
        if not line.endswith(b"\n"):
            is_current = channel is self._scans or channel is self._urgent
            await self._end(channel.process)
            failure = NvmlCrash if is_current else NvmlInterruption
            raise failure(UnavailableReason.DRIVER_UNUSABLE, _DIED)
        answer = json.loads(line)
        if "error" in answer:
            kind = UnavailableReason.LOST if answer["lost"] else UnavailableReason.DRIVER_UNUSABLE
            raise NvmlFailure(kind, f"NVML cannot {_DOING[method]}: {answer['error']}", answer.get("code"))
        return answer["reading"]


def _with_link_throughput(sample: Sample, before: Sample | None) -> Sample:
    """Add NVLink's throughput if the process could not compute it.

    A new process has no earlier reading, and an observer starts a new process for each check.
    """
    counters = Measure.LINK_SENT, Measure.LINK_RECEIVED
    if not before or Measure.LINK_THROUGHPUT in sample.values:
        return sample
    if not all(name in sample.values and name in before.values for name in counters):
        return sample
    rise = sum(sample.values[name] - before.values[name] for name in counters)
    if rise < 0 or sample.time <= before.time:
        return sample
    rate = rise / (sample.time - before.time)
    return replace(sample, values={Measure.LINK_THROUGHPUT.value: rate, **sample.values})


async def _next_line(channel: _Channel, seconds: float) -> bytes | None:
    """Return the answer: None if one call into NVML exceeds `seconds`, and empty if the process has died."""
    line: bytes | None = b"\n"
    while line == b"\n":  # An empty line says that the calls are returning: see `progress`.
        line = await _read_line(channel, seconds)
    return line


async def _read_line(channel: _Channel, seconds: float) -> bytes | None:
    for step in deadlines.steps(seconds):
        try:
            async with asyncio.timeout(step):
                return await channel.answers.readline()
        except TimeoutError:
            continue
        except ConnectionError:
            return b""
    return None
