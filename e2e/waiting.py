"""Waiting on a condition, with a deadline that says what was last seen."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(what: str, condition: Callable[[], T | None], seconds: float = 60, longest_pause: float = 0.2) -> T:
    """Return the first true value of `condition`. An OSError from it counts as "not yet"."""
    deadline = time.monotonic() + seconds
    pause = 0.01
    while True:
        last: object
        try:
            if value := condition():
                return value
            last = value
        except OSError as error:
            last = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}; last saw {last!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)
