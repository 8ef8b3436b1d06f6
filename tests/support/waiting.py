"""Waits for a condition inside an event loop, which the sandbox's `until` would block."""

import asyncio


async def until(condition):
    """The test's own timeout ends a wait that never succeeds."""
    while not condition():  # noqa: ASYNC110 - nothing announces the change
        await asyncio.sleep(0.01)
