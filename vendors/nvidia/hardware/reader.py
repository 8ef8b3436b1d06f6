"""Reads every card through NVML, so that one bad card neither hides nor slows the others."""

import asyncio
import os
import time
from asyncio.subprocess import Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Change, Problem
from gpuyard.vendors.adapter import Reporter
from gpuyard.vendors.host import Host
from gpuyard.vendors.nvidia.hardware.worker import NvmlCrash, NvmlFailure, Worker
from gpuyard.vendors.nvidia.hardware.xidpipe import XidPipe
from gpuyard.vendors.nvidia.readings import CardReading, DriverReading

# After this many hangs or crashes in one scan the driver is to blame, and asking on only delays saying so.
_MAX_FATALITIES = 2


class Reader:
    """A card that fails is retried by a spare process, which sees the driver as it is now. Until that
    succeeds, the main one does not touch a card that hung or crashed it.
    """

    def __init__(
        self, host: Host, library: Path, killed: dict[Process, float], report: Reporter | None
    ) -> None:
        self._pause = host.driver_timeout
        self._xids = XidPipe(report) if report else None
        self._main = Worker(host, library, killed, self._xids.outlet if self._xids else None)
        # It measures as well, as that may be what hangs. Its Xids would be told twice.
        self._nowhere = os.open(os.devnull, os.O_WRONLY)
        self._spare = Worker(host, library, killed, self._nowhere if report else None)
        self.samples = self._main.samples
        self._failing: dict[str, NvmlFailure] = {}
        self._recheck: asyncio.Task[set[str]] | None = None
        self._recheck_at = 0.0

    async def read(self, addresses: Sequence[str]) -> tuple[DriverReading, dict[str, CardReading | Problem]]:
        await self._readmit()
        cards: dict[str, CardReading | Problem] = {
            at: f.problem for at, f in self._failing.items() if f.fatal
        }
        driver, fatalities = DriverReading(), 0
        for address in [address for address in addresses if address not in cards]:
            try:
                driver = await self._open()
            except NvmlFailure as failure:
                return driver, dict.fromkeys(addresses, failure.problem) | cards
            try:
                cards[address] = await self._read(address)
                self._failing.pop(address, None)
            except NvmlFailure as failure:
                self._failing[address], cards[address] = failure, failure.problem
                fatalities += failure.fatal
                if fatalities == _MAX_FATALITIES:
                    return driver, dict.fromkeys(addresses, failure.problem) | cards
        return driver, cards

    async def reshape(self, address: str, change: Change) -> CardReading:
        if (failure := self._failing.get(address)) and failure.fatal:
            raise GpuyardError(failure.problem.message)
        try:
            await self._open()
            card = await self._main.read(address, measuring=False)
            if not change:
                return card
            await self._main.change(address, change)
            return await self._main.read(address, measuring=False)
        except NvmlFailure as refusal:
            raise GpuyardError(refusal.problem.message) from None

    async def close(self) -> None:
        if self._recheck:
            self._recheck.cancel()
            await asyncio.wait([self._recheck])
        await self._spare.stop()
        await self._main.stop()
        os.close(self._nowhere)
        if self._xids:
            self._xids.close()

    async def _open(self) -> DriverReading:
        # A process that was killed from outside says nothing about the driver, so it gets a second try.
        with suppress(NvmlCrash):
            return await self._main.open()
        return await self._main.open()

    async def _read(self, address: str) -> CardReading:
        with suppress(NvmlCrash):
            return await self._main.read(address)
        await self._open()
        return await self._main.read(address)

    async def _readmit(self) -> None:
        if self._recheck and self._recheck.done():
            recovered, self._recheck = self._recheck.result() & self._failing.keys(), None
            for address in recovered:
                del self._failing[address]
            if recovered:
                await self._main.stop()  # NVML lists the cards only when it starts.
        if self._failing and not self._recheck and time.monotonic() >= self._recheck_at:
            self._recheck_at = time.monotonic() + self._pause
            self._recheck = asyncio.create_task(self._changed(dict(self._failing)))

    async def _changed(self, failing: Mapping[str, NvmlFailure]) -> set[str]:
        """The cards that can be read now, or that now fail without harm."""
        changed = set()
        for address, before in failing.items():
            try:
                await self._spare.open()
                await self._spare.read(address)
                changed.add(address)
            except NvmlFailure as failure:
                if before.fatal and not failure.fatal:
                    changed.add(address)
        await self._spare.stop()
        return changed
