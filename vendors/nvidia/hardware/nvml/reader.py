"""Reads every card through NVML, so that one bad card neither hides nor slows the others."""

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

_NO_CARD_ANSWERS = Unavailability(
    UnavailableReason.DRIVER_HUNG, "NVML did not answer for any of the node's GPUs"
)


class _OpenFailure(NvmlFailure):
    """NVML did not start, which is no card's fault."""


class Reader:
    """A card that fails is retried by a spare process, which sees the driver as it is now. Until that
    succeeds, the main one does not touch a card that hung or crashed it.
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
        """An observer hears no Xids, since listening would keep the driver open."""
        self._pause = host.driver_timeout
        self._observing = observing
        self._measures = report is not None
        self._xids = XidPipe(report) if report and not observing else None
        self._main = Worker(host, library, killed, samples, self._xids.outlet if self._xids else None)
        # It listens as well, as that may be what hangs. Its Xids would be told twice.
        self._nowhere = os.open(os.devnull, os.O_WRONLY)
        self._spare = Worker(host, library, killed, {}, self._nowhere if self._xids else None)
        self._failing: dict[str, NvmlFailure] = {}
        self._measured: set[str] = set()
        self._recheck: asyncio.Task[set[str]] | None = None
        self._recheck_at = 0.0

    async def read(
        self, addresses: Sequence[str], *, urgent: bool = False, measuring: bool = True
    ) -> tuple[DriverReading, dict[str, GpuReading | Unavailability]]:
        """An `urgent` call may run beside a scan."""
        if not urgent:
            await self._readmit()
        try:
            driver, cards = await self._read_all(addresses, urgent=urgent, measuring=measuring)
        except _OpenFailure as failure:
            driver, cards = DriverReading(), dict.fromkeys(addresses, failure.problem)
        return driver, cards | self._left_out()

    async def release(self) -> None:
        """Closes the driver until the next read. It remembers which cards fail."""
        await self._stop_recheck()
        await self._main.stop()

    async def _read_all(
        self, addresses: Sequence[str], *, urgent: bool, measuring: bool
    ) -> tuple[DriverReading, dict[str, GpuReading | Unavailability]]:
        """Goes round the cards until none hangs, so the process that is left hears all the others' Xids.

        A card is blamed for its second hang, if the driver has worked in between: NVML has started again and,
        on a node with enough cards to tell by, another card has answered.
        """
        driver, cards = DriverReading(), dict[str, GpuReading | Unavailability]()
        driver_worked_since_hang: dict[str, bool] = {}
        while asked := [address for address in addresses if address not in self._left_out()]:
            hangs, has_enough_cards = 0, len(asked) >= MIN_GPUS_TO_BLAME_DRIVER
            for address in asked:
                driver = await self._open()
                try:
                    cards[address] = await self._read(address, urgent=urgent, measuring=measuring)
                except _OpenFailure:
                    raise
                except NvmlHang as hang:
                    hangs += 1
                    if driver_worked_since_hang.get(address):
                        self._failing[address] = hang
                    driver_worked_since_hang[address] = not has_enough_cards
                    # The retry of a hung card may be holding a lock that this card's call waited for.
                    await self._stop_recheck()
                    continue
                except NvmlFailure as failure:
                    cards[address] = failure.problem
                driver_worked_since_hang = dict.fromkeys(driver_worked_since_hang, True)
            if has_enough_cards and hangs == len(asked):
                return driver, dict.fromkeys(addresses, _NO_CARD_ANSWERS)
            if not hangs:
                break
        return driver, cards

    def _left_out(self) -> dict[str, Unavailability]:
        return {address: failure.problem for address, failure in self._failing.items() if failure.fatal}

    async def repartition(
        self, address: str, change: PartitionChange
    ) -> tuple[DriverReading, dict[str, GpuReading]]:
        """It may run beside a scan."""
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
        # A card that has been failing is always measured, since that may have shown only in a sensor.
        is_due = measuring or address in self._failing or not (urgent or address in self._measured)
        measuring = self._measures and is_due
        read = partial(self._main.read, address, urgent=urgent, measuring=measuring, walking=urgent)
        try:
            card = await self._with_second_try(read)
        except NvmlFailure as failure:
            self._measured.discard(address)
            if not isinstance(failure, NvmlHang | _OpenFailure):  # Only `_read_all` can confirm a hang.
                self._failing[address] = failure
            raise
        self._failing.pop(address, None)
        if measuring:
            self._measured.add(address)
        return card

    async def _with_second_try(self, call: Callable[[], Awaitable[T]]) -> T:
        """The process may have been killed from outside. Any part of a change can be repeated."""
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
        await self._take_recheck()
        if self._failing and not self._recheck and time.monotonic() >= self._recheck_at:
            self._recheck_at = time.monotonic() + self._pause
            self._recheck = asyncio.create_task(self._changed(dict(self._failing)))
            if self._observing:  # Its retry must be over when the scan is.
                await asyncio.wait([self._recheck])
                await self._take_recheck()

    async def _take_recheck(self) -> None:
        if self._recheck and self._recheck.done():
            recheck, self._recheck = self._recheck, None
            recovered = set() if recheck.cancelled() else recheck.result() & self._failing.keys()
            for address in recovered:
                del self._failing[address]
            if recovered:
                await self._main.stop()  # NVML lists the cards only when it starts.

    async def _stop_recheck(self) -> None:
        if self._recheck and self._recheck.cancel():
            await asyncio.wait([self._recheck])
        await self._spare.stop()

    async def _changed(self, failing: Mapping[str, NvmlFailure]) -> set[str]:
        """The cards that can be read now, or that now fail without harm."""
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
    """A caller that gives up still waits, so that the card is not left half changed."""
    work = asyncio.ensure_future(change)
    try:
        await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.gather(work, return_exceptions=True)
        raise
