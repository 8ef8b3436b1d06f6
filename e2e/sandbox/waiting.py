"""Waits for a condition. A timeout says what was last seen."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

DEFAULT_TIMEOUT = float(os.environ.get("WAIT_SECONDS") or 180)
"""In seconds. It is far more than anything takes on an idle machine, as the suites share few cores."""


class NotYet(OSError):
    """A condition raises this with what it has seen, so that a timeout can show it."""


def until(
    what: str, condition: Callable[[], T | None], seconds: float = DEFAULT_TIMEOUT, longest_pause: float = 1
) -> T:
    """Call `condition` until it returns a true value, and return that. Any OSError counts as "not yet"."""
    began = time.monotonic()
    while True:
        last_seen: object
        try:
            last_seen = value = condition()
            if value:
                return value
        except OSError as error:
            last_seen = error
        waited = time.monotonic() - began
        if waited > seconds:
            raise TimeoutError(f"waited {seconds:g} s for {what}; last saw {last_seen!r}")
        time.sleep(min(0.03 + waited / 4, longest_pause))


def until_equal(read: Callable[[], T], wanted: T) -> None:
    """Call `read` until it returns `wanted`."""

    def matches() -> bool:
        seen = read()
        if seen != wanted:
            raise NotYet(seen)
        return True

    until(repr(wanted), matches)
