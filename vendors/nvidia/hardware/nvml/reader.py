"""Reads every GPU through NVML, in such a way that one bad GPU neither hides nor slows the others."""

import asyncio
import os
import time
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import Unavailability, UnavailableReason
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.telemetry import Sample
from gpuyard.vendors.backend import EventReporter
from gpuyard.vendors.hardware.deadlines import MIN_GPUS_TO_BLAME_DRIVER
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.nvml.worker import (
    KilledProcess,
    NvmlCrash,
    NvmlFailure,
    NvmlHang,
    NvmlInterruption,
    Worker,
)
from gpuyard.vendors.nvidia.hardware.nvml.xid_pipe import XidPipe
from gpuyard.vendors.nvidia.profile.readings import DriverReading, GpuReading

T = TypeVar("T")

_NO_GPU_ANSWERS = Unavailability(
    UnavailableReason.DRIVER_HUNG, "NVML did not answer for any of the node's GPUs"
)


class _OpenFailure(NvmlFailure):
    """NVML did not start, which is not the fault of any one GPU."""


class Reader:
    """Reads GPUs with a main NVML process, and retries failing GPUs with a spare one.

    The spare process is started for each retry, so it sees the driver as it is now. Until a retry succeeds,
    the main process does not touch a GPU that hung or crashed it.
    """

    def __init__(
        self,
        host: Host,
        library: Path,
        killed: dict[Process, KilledProcess],
        report: EventReporter | None,
        samples: dict[str, Sample],
        *,
        observing: bool = False,
    ) -> None:
        """With `observing`, no Xids are listened for, because listening would keep the driver open."""
        self._pause = host.driver_timeout
        self._observing = observing
        self._measures = report is not None
        self._xids = XidPipe(report) if report and not observing else None
        self._main = Worker(host, library, killed, samples, self._xids.outlet if self._xids else None)
        # The spare process listens for Xids too, since that may be what hangs. Its Xids are discarded, or
        # they would be reported twice.
        self._nowhere = os.open(os.devnull, os.O_WRONLY)
        self._spare = Worker(host, library, killed, {}, self._nowhere if self._xids else None)
        self._failing: dict[str, NvmlFailure] = {}
        self._measured: set[str] = set()
        self._recheck: asyncio.Task[set[str]] | None = None
        self._recheck_at = 0.0

    async def read(
        self, addresses: Sequence[str], *, urgent: bool = False, measuring: bool = True
    ) -> tuple[DriverReading, dict[str, GpuReading | Unavailability]]:
        """Read the GPUs at `addresses`. An `urgent` call, which is a prepare's, may run beside a scan."""
        if not urgent:
            await self._readmit()
        try:
            driver, readings = await self._read_all(addresses, urgent=urgent, measuring=measuring)
        except _OpenFailure as failure:
            driver = DriverReading()
            readings = dict.fromkeys(addresses, failure.problem)
        return driver, readings | self._excluded()

    async def release(self) -> None:
        """Close the driver until the next read, but remember which GPUs are failing."""
        await self._stop_recheck()
        await self._main.stop()

    async def _read_all(
        self, addresses: Sequence[str], *, urgent: bool, measuring: bool
    ) -> tuple[DriverReading, dict[str, GpuReading | Unavailability]]:
        """Read the GPUs in rounds until none hangs, so that the last process listens for all others' Xids.

        A GPU is blamed for its second hang, if the driver has worked in between: NVML has started again and,
        on a node with enough GPUs to tell by, another GPU has answered.
        """
        driver = DriverReading()
        readings: dict[str, GpuReading | Unavailability] = {}
        driver_worked_since_hang: dict[str, bool] = {}
        while asked := [address for address in addresses if address not in self._excluded()]:
            hangs = 0
            has_enough_gpus = len(asked) >= MIN_GPUS_TO_BLAME_DRIVER
            for address in asked:
                driver = await self._open()
                try:
                    readings[address] = await self._read(address, urgent=urgent, measuring=measuring)
                except _OpenFailure:
                    raise
                except NvmlHang as hang:
                    hangs += 1
                    if driver_worked_since_hang.get(address):
                        self._failing[address] = hang
                    driver_worked_since_hang[address] = not has_enough_gpus
                    # The retry of a hung GPU may be holding a lock that this GPU's call waited for.
                    await self._stop_recheck()
                    continue
                except NvmlFailure as failure:
                    readings[address] = failure.problem
                driver_worked_since_hang = dict.fromkeys(driver_worked_since_hang, True)
            if has_enough_gpus and hangs == len(asked):
                return driver, dict.fromkeys(addresses, _NO_GPU_ANSWERS)
            if not hangs:
                break
        return driver, readings

    def error_codes(self) -> dict[str, int | None]:
        """Return NVML's last error code for each failing GPU, by PCI address."""
        return {address: failure.code for address, failure in self._failing.items()}

    def _excluded(self) -> dict[str, Unavailability]:
        """Return the problems of the GPUs that the main process must not touch."""
        return {address: failure.problem for address, failure in self._failing.items() if failure.fatal}

    async def repartition(
        self, address: str, change: PartitionChange
    ) -> tuple[DriverReading, dict[str, GpuReading]]:
        """Apply the change and read the GPU again. This may run beside a scan."""
        if (failure := self._failing.get(address)) and failure.fatal:
            raise GpuyardError(failure.problem.message)
        try:
            driver = await self._open()
            if change:
                await _uninterrupted(self._with_second_try(partial(self._main.change, address, change)))
                await self._open()
            return driver, {address: await self._read(address, urgent=True, measuring=False)}
        except NvmlFailure as refusal:
            raise GpuyardError(refusal.problem.message) from None

    async def close(self) -> None:
        await self.release()
        os.close(self._nowhere)
        if self._xids:
            self._xids.close()

    async def _open(self) -> DriverReading:
        try:
            # A process that was killed from outside says nothing about the driver, so it gets a second try.
            with suppress(NvmlCrash):
                return await self._main.open()
            return await self._main.open()
        except NvmlFailure as failure:
            raise _OpenFailure(failure.problem.kind, failure.problem.message) from None

    async def _read(self, address: str, *, urgent: bool, measuring: bool) -> GpuReading:
        # A GPU that has been failing is always measured, since that may have shown only in a sensor.
        is_due = measuring or address in self._failing or not (urgent or address in self._measured)
        measuring = self._measures and is_due
        read = partial(self._main.read, address, urgent=urgent, measuring=measuring, walking=urgent)
        try:
            reading = await self._with_second_try(read)
        except NvmlFailure as failure:
            self._measured.discard(address)
            if not isinstance(failure, NvmlHang | _OpenFailure):  # Only `_read_all` can confirm a hang.
                self._failing[address] = failure
            raise
        self._failing.pop(address, None)
        if measuring:
            self._measured.add(address)
        return reading

    async def _with_second_try(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call once if the process dies, as it may have been killed from outside.

        Any part of a change can safely be repeated.
        """
        has_crashed = False
        while True:
            try:
                return await call()
            except NvmlInterruption:
                pass
            except NvmlCrash:
                if has_crashed:
                    raise
                has_crashed = True
            await self._open()

    async def _readmit(self) -> None:
        """Take the last retry's result, and start the next retry of the failing GPUs if one is due."""
        await self._take_recheck()
        if self._failing and not self._recheck and time.monotonic() >= self._recheck_at:
            self._recheck_at = time.monotonic() + self._pause
            self._recheck = asyncio.create_task(self._recovered(dict(self._failing)))
            if self._observing:  # An observer's retry must end before its scan does.
                await asyncio.wait([self._recheck])
                await self._take_recheck()

    async def _take_recheck(self) -> None:
        if self._recheck and self._recheck.done():
            recheck, self._recheck = self._recheck, None
            recovered = set() if recheck.cancelled() else recheck.result() & self._failing.keys()
            for address in recovered:
                del self._failing[address]
            if recovered:
                await self._main.stop()  # NVML lists the GPUs only when it starts.

    async def _stop_recheck(self) -> None:
        if self._recheck and self._recheck.cancel():
            await asyncio.wait([self._recheck])
        await self._spare.stop()

    async def _recovered(self, failing: Mapping[str, NvmlFailure]) -> set[str]:
        """Retry the failing GPUs. Return those that can now be read, or that no longer hang or crash NVML."""
        changed = set()
        for address, before in failing.items():
            try:
                await self._spare.open()
                await self._spare.read(address, measuring=self._measures)
                changed.add(address)
            except NvmlFailure as failure:
                if before.fatal and not failure.fatal:
                    changed.add(address)
        await self._spare.stop()
        return changed


async def _uninterrupted(change: Awaitable[None]) -> None:
    """Wait for the change even if the caller is cancelled, so that the GPU is not left half changed."""
    work = asyncio.ensure_future(change)
    try:
        await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.gather(work, return_exceptions=True)
        raise
