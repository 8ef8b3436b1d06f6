"""Waiting on a condition, with a deadline that says what was last seen."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

DEFAULT_TIMEOUT = 180
"""Far more than anything takes on an idle machine: the suites run side by side on few cores."""


def until(
    what: str, condition: Callable[[], T | None], seconds: float = DEFAULT_TIMEOUT, longest_pause: float = 1
) -> T:
    """Return the first true value of `condition`. An OSError from it counts as "not yet"."""
    began = time.monotonic()
    while True:
        last: object
        try:
            if value := condition():
                return value
            last = value
        except OSError as error:
            last = error
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"waited {seconds:g} s for {what}; last saw {last!r}")
        time.sleep(min(0.03 + waited / 4, longest_pause))


def until_equal(value: Callable[[], T], wanted: T) -> None:
    """For what follows a moment after something that has been waited for."""

    def matches() -> bool:
        if (seen := value()) != wanted:
            raise OSError(seen)
        return True

    until(repr(wanted), matches)
