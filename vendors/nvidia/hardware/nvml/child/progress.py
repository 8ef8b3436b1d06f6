"""Tells the agent that NVML's calls are still returning.

Reading a GPU takes about a hundred calls, and the deadline is for each of them, so that a slow driver is not
taken for a hung one.
"""

import ctypes
import threading
import time
from typing import Any, TextIO

_INTERVAL_SECONDS = 0.05


class _Progress(threading.local):
    answers: TextIO | None = None
    reported_at = 0.0


_progress = _Progress()


def report_to(answers: TextIO) -> None:
    """From now on, have this thread write empty lines to `answers` for as long as its calls return."""
    _progress.answers = answers
    _progress.reported_at = time.monotonic()


class Library(ctypes.CDLL):
    """A shared library that reports progress after each call."""

    def __getitem__(self, name: str) -> Any:
        function = super().__getitem__(name)
        function.errcheck = _after_call
        return function


def _after_call(result: Any, *_: object) -> Any:
    now = time.monotonic()
    if _progress.answers and now - _progress.reported_at > _INTERVAL_SECONDS:
        _progress.reported_at = now
        print(file=_progress.answers, flush=True)
    return result
