"""Limits the rate of requests to the API server, as gpuid's `QPS` and `BURST` do."""

import asyncio
import time


class RateLimiter:
    """Allows `rate` calls a second on average, and `burst` calls at once after a quiet time."""

    def __init__(self, rate: float, burst: int) -> None:
        self._interval = 1 / rate
        self._max_saved_seconds = self._interval * (burst - 1)
        self._next_due = 0.0

    async def wait(self) -> None:
        now = time.monotonic()
        due = max(self._next_due, now - self._max_saved_seconds)
        self._next_due = due + self._interval
        await asyncio.sleep(due - now)
