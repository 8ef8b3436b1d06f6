"""The history store, from the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from gpuyard.daemon.threads import detached
from gpuyard.inventory.history.database import Database

T = TypeVar("T")

_AT_ONCE = 2


class Store:
    """Each user has its own, so that a thousand journals wait in line without holding up a query."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._threads = asyncio.Semaphore(_AT_ONCE)

    async def call(self, method: Callable[..., T], *arguments: Any) -> T:
        async with self._threads:
            return await detached(method, *arguments)
