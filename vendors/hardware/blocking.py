"""Work that may never return from a kernel driver."""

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
    """Waits for the first of them to be done."""
    waited = list(map(asyncio.wrap_future, futures))
    try:
        await deadlines.wait(waited, seconds)
    finally:
        for future in waited:
            if not future.cancel():
                future.exception()  # The caller takes it from the original.


class SysfsWriter:
    """Changes cards through sysfs. One that is stuck on a card is not joined by more."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last: dict[str, Future[None]] = {}

    async def run(self, address: str, work: Callable[[], None]) -> None:
        if address not in self._last or self._last[address].done():
            self._last[address] = future = apart(work)
            await wait([future], self._seconds)
            if future.done():
                return future.result()
        raise GpuyardError(f"a write to the sysfs files of {address} has not returned from the kernel")
