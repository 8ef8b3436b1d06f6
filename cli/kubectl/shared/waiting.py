"""Waits for the cluster, and says meanwhile what for."""

import asyncio
import time
from collections.abc import Awaitable, Callable

_POLL_SECONDS = 0.5
_QUIET_SECONDS = 2


async def outwait(
    blocker: Callable[[], Awaitable[str | None]], seconds: float, say: Callable[[str], None]
) -> str | None:
    """Returns what still blocks once the time is up."""
    began, said = time.monotonic(), None
    while (state := await blocker()) and (waited := time.monotonic() - began) <= seconds:
        if state != said and waited > _QUIET_SECONDS:
            say(f"waiting: {(said := state)}")
        await asyncio.sleep(min(_POLL_SECONDS + waited / 20, 5))
    return state
