"""Waits, with a deadline, for threads whose work may never return from a kernel driver."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.runtime.threads import start_daemon_thread
from gpuyard.vendors.hardware import deadlines


async def wait(futures: Collection[Future[Any]], seconds: float) -> None:
    """Wait until the first of the futures is done, or until the deadline has passed."""
    waited = list(map(asyncio.wrap_future, futures))
    try:
        await deadlines.wait(waited, seconds)
    finally:
        for future in waited:
            if not future.cancel():
                # This marks the error as seen. The caller gets it from the original future.
                future.exception()


class SysfsWriter:
    """Changes GPUs through sysfs. While a write to one GPU is stuck, no other is started for that GPU."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last: dict[str, Future[None]] = {}

    async def run(self, address: str, work: Callable[[], None]) -> None:
        if address not in self._last or self._last[address].done():
            future = start_daemon_thread(work)
            self._last[address] = future
            await wait([future], self._seconds)
            if future.done():
                return future.result()
        raise GpuyardError(f"a write to the sysfs files of {address} has not returned from the kernel")
