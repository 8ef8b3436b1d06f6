"""Waits, with a deadline, for threads whose work may never return from a kernel driver."""

import asyncio
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware import deadlines

T = TypeVar("T")


def apart(work: Callable[[], T]) -> Future[T]:
    """Not in an executor: at exit, that would wait for a thread that is stuck in the driver."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return future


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
            future = apart(work)
            self._last[address] = future
            await wait([future], self._seconds)
            if future.done():
                return future.result()
        raise GpuyardError(f"a write to the sysfs files of {address} has not returned from the kernel")
