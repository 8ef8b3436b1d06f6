"""ControlLoop, which runs all the background work of the agent and the controller."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from gpuyard.api.errors import GpuyardError

log = logging.getLogger(__name__)

STARTING = "starting"
"""The `problem` of a loop whose first step has not ended yet."""

# The runbook tells users to filter their logs by this field, so its name is part of the public surface.
_LOG_FIELD = "chore"
_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 2.0
_SECONDS_BETWEEN_CANCELLATIONS = 3


class FatalError(GpuyardError):
    """A step raises this to end the process. Any other GpuyardError from a step is retried."""


def redact_problem(problem: str) -> str:
    """Return words that are safe on an unauthenticated probe, since `problem` may name a user's pod."""
    return problem if problem == STARTING else "it is failing, and the log has the cause"


def backoff_delays(max_seconds: float = _MAX_RETRY_SECONDS) -> Iterator[float]:
    """Yield growing delays with jitter, so that a fleet does not return to a recovering server at once."""
    delay = _FIRST_RETRY_SECONDS
    while True:
        yield delay * random.uniform(0.5, 1)
        delay = min(delay * 2, max_seconds)


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks again and again until they have ended, since a library may swallow a cancellation."""
    pending = set(tasks)
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=_SECONDS_BETWEEN_CANCELLATIONS)


class ControlLoop:
    """Runs `step` at the start, when it is triggered, and every `interval` seconds if there is an interval.

    A step that raises GpuyardError or OSError is retried with back-off, and fails the readiness probe.
    Any other exception is a bug, and ends the process. A step that stalls fails the liveness probe;
    `longest_wait` is how many seconds it may rightly spend waiting for others.
    With `redact_errors`, the probes do not quote the step's errors, which may name users' pods.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], Awaitable[None]],
        interval: float | None,
        longest_wait: float = 0,
        *,
        redact_errors: bool = False,
    ) -> None:
        self.name = name
        self.longest_wait = longest_wait
        self.problem: str | None = STARTING
        """Why the last step failed, or None if it succeeded."""
        self.runs = 0
        self.failures = 0
        self._step = step
        self._interval = interval
        self._redact_errors = redact_errors
        self._last_progress: float | None = None
        self._last_step_ended = float("-inf")
        self._triggered = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._requeue_seconds: float | None = None
        self._waiters: list[asyncio.Event] = []

    @property
    def public_problem(self) -> str | None:
        return redact_problem(self.problem) if self.problem and self._redact_errors else self.problem

    def trigger(self) -> None:
        self._triggered.set()

    def trigger_after(self, seconds: float) -> None:
        """Trigger the loop in `seconds` at the latest. Further calls until then do not put that off."""
        event_loop = asyncio.get_running_loop()
        if self._timer and self._timer.when() > event_loop.time() + seconds:
            self._timer.cancel()
            self._timer = None
        if not self._timer:
            self._timer = event_loop.call_later(seconds, self._on_timer)

    def trigger_debounced(self, min_gap: float) -> None:
        """Trigger the loop once `min_gap` seconds have passed since its last step. Costly steps use this."""
        if self._last_progress is None:
            self.trigger_after(max(self._last_step_ended + min_gap - time.monotonic(), 0))
        else:
            self.trigger_after(min_gap)

    def requeue_after(self, seconds: float) -> None:
        """A step calls this to replace the next pause, whether that is the interval or a back-off."""
        self._requeue_seconds = seconds

    async def run_and_wait(self) -> None:
        """Return once a step that began after this call has ended, whether or not it succeeded."""
        done = asyncio.Event()
        self._waiters.append(done)
        self.trigger()
        await done.wait()

    def report_progress(self) -> None:
        """A long step calls this as it goes, to keep the liveness probe passing."""
        self._last_progress = time.monotonic()

    def report_success(self) -> None:
        """A long step, such as a watch, calls this to end an earlier failure before the step itself ends."""
        if self.problem not in (None, STARTING):
            log.info("recovered", extra={_LOG_FIELD: self.name})
        self.problem = None

    def stall_problem(self, stall_timeout: float) -> str | None:
        """Return why the liveness probe should fail, if it should."""
        seconds = time.monotonic() - self._last_progress if self._last_progress else 0
        return f"no progress for {seconds:.0f} s" if seconds > self.longest_wait + stall_timeout else None

    async def run(self) -> None:
        delays = backoff_delays()
        task = asyncio.current_task()
        # The process must still stop if a library swallows our cancellation, so this is not `while True`.
        while task and not task.cancelling():
            self._triggered.clear()
            if await self._run_step():
                pause = self._interval
                delays = backoff_delays()
            else:
                pause = next(delays)
            pause = self._requeue_seconds or pause
            self._requeue_seconds = None
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if task.cancelling() else pause):
                    await self._triggered.wait()

    def _on_timer(self) -> None:
        self._timer = None
        self.trigger()

    async def _run_step(self) -> bool:
        """Return whether the step succeeded."""
        waiters = self._waiters
        self._waiters = []
        self.report_progress()
        try:
            await self._step()
        except FatalError:
            raise
        except (GpuyardError, OSError) as error:
            self._report_failure(str(error) or repr(error))
        else:
            self.report_success()
        finally:
            self._last_progress = None
            self._last_step_ended = time.monotonic()
        self.runs += 1
        for waiter in waiters:
            waiter.set()
        return self.problem is None

    def _report_failure(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem, extra={_LOG_FIELD: self.name})
        self.problem = problem
        self.failures += 1
