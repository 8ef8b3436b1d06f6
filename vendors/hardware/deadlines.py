"""Deadlines for calls into a driver, which hardly count the time for which this process was paused.

After SIGSTOP or a cgroup freeze, a plain timeout would expire before the call had had a chance to run.
"""

import asyncio
from collections.abc import Collection, Iterator
from itertools import repeat
from typing import Any

_STEPS = 10
# When at least this many GPUs stop answering together, and no other answers, their driver is to blame.
MIN_GPUS_TO_BLAME_DRIVER = 3


def steps(seconds: float) -> Iterator[float]:
    """Yield timeouts to wait out one after another. A pause of any length uses up only one of them."""
    return repeat(seconds / _STEPS, _STEPS)


async def wait(futures: Collection[asyncio.Future[Any]], seconds: float) -> bool:
    """Wait for the first of the futures, and return whether any was done in time."""
    for step in steps(seconds):
        done, _ = await asyncio.wait(futures, timeout=step, return_when=asyncio.FIRST_COMPLETED)
        if done:
            return True
    return False
