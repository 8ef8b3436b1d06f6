"""`QPS` and `BURST`."""

import asyncio
import time


class RateLimiter:
    def __init__(self, rate: float, burst: int) -> None:
        self._gap = 1 / rate
        self._credit = self._gap * (burst - 1)
        self._next = 0.0

    async def wait(self) -> None:
        now = time.monotonic()
        due = max(self._next, now - self._credit)
        self._next = due + self._gap
        await asyncio.sleep(due - now)
