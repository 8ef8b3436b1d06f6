"""Runs the history database's blocking calls without blocking the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from gpuyard.inventory.history.database import Database
from gpuyard.runtime.threads import call_in_daemon_thread

T = TypeVar("T")

_MAX_THREADS = 2


class AsyncDatabase:
    """Each user has its own instance, so that a thousand journals wait in line without holding up a query."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._threads = asyncio.Semaphore(_MAX_THREADS)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        async with self._threads:
            return await call_in_daemon_thread(function, *arguments)
