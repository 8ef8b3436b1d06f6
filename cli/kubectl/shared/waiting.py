"""Waits for a change in the cluster, and meanwhile tells the user what it is waiting for."""

import asyncio
import time
from collections.abc import Awaitable, Callable

_MIN_POLL_SECONDS = 0.5
_MAX_POLL_SECONDS = 5
# A wait that is shorter than this is not worth a line of output.
_QUIET_SECONDS = 2


async def wait_until_unblocked(
    find_blocker: Callable[[], Awaitable[str | None]], seconds: float, report: Callable[[str], None]
) -> str | None:
    """Poll until `find_blocker` returns None. If the time runs out first, return the last blocker."""
    started = time.monotonic()
    reported = None
    while True:
        blocker = await find_blocker()
        waited = time.monotonic() - started
        if not blocker or waited > seconds:
            return blocker
        if blocker != reported and waited > _QUIET_SECONDS:
            report(blocker)
            reported = blocker
        await asyncio.sleep(min(_MIN_POLL_SECONDS + waited / 20, _MAX_POLL_SECONDS))
