"""Tells the agent that NVML's calls are returning. It runs in the child process: see `nvml`.

Reading a card takes about a hundred calls, and the deadline is for each of them: a slow driver is not hung.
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
    """From now on, this thread writes empty lines there for as long as its calls return."""
    _progress.answers, _progress.reported_at = answers, time.monotonic()


class Library(ctypes.CDLL):
    def __getitem__(self, name: str) -> Any:
        function = super().__getitem__(name)
        function.errcheck = _after_call
        return function


def _after_call(result: Any, *_: object) -> Any:
    if _progress.answers and (now := time.monotonic()) - _progress.reported_at > _INTERVAL_SECONDS:
        _progress.reported_at = now
        print(file=_progress.answers, flush=True)
    return result
