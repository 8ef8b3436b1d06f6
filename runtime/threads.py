"""Runs calls that may never return, such as a read from a hung kernel driver, in daemon threads.

An executor's thread would hold up other calls, and the process would wait for it at exit.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def start_daemon_thread(call: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def call_in_daemon_thread(call: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.wrap_future(start_daemon_thread(call, *arguments))
