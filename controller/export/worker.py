"""Carries one exporter's batches from the outbox to its sink."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from gpuyard.api.errors import GpuyardError
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.domain.export_destinations import Destination
from gpuyard.inventory.export_metrics import ExportMetrics
from gpuyard.inventory.history.outbox import Backlog, Outbox
from gpuyard.inventory.sinks.sink import Sink, log_completed, open_sink, redact_unexpected_errors
from gpuyard.kube.control_loop import ControlLoop, backoff_delays
from gpuyard.runtime.threads import call_in_daemon_thread

log = logging.getLogger(__name__)

_IDLE_SECONDS = 60
_LAST_RETRY_SECONDS = 30
_ROUND_SECONDS = 5


class ExportWorker:
    """A batch leaves the outbox only after the sink has taken it."""

    def __init__(
        self,
        name: str,
        resolve: Callable[[], Awaitable[Destination]],
        store: AsyncDatabase,
        cluster: str,
        limit: int,
        tally: ExportMetrics,
    ) -> None:
        self.backlog = Backlog()
        self.dropped = 0
        self.loop = ControlLoop(f"exporter {name}", self._attempt, _IDLE_SECONDS)
        self._name = name
        self._resolve = resolve
        self._store = store
        self._outbox = Outbox(store.database, cluster, name)
        self._limit = limit
        self._tally = tally
        self._open: tuple[Destination, Sink] | None = None
        self._retries = backoff_delays(_LAST_RETRY_SECONDS)
        self._not_before = 0.0

    async def run(self) -> None:
        try:
            await self.loop.run()
        finally:
            self._close()

    async def _attempt(self) -> None:
        self.backlog, dropped = await self._store.call(self._outbox.trim, self._limit)
        if dropped:
            self.dropped += dropped
            log.error("the backlog is full", extra={"exporter": self._name, "dropped": dropped})
        # New batches wake us, and must not cut a back-off short.
        if (pause := self._not_before - time.monotonic()) > 0:
            self.loop.requeue_after(pause)
            raise GpuyardError(self.loop.problem)
        try:
            await self._deliver(await self._sink())
        except GpuyardError:
            self.loop.requeue_after(pause := next(self._retries))
            self._not_before = time.monotonic() + pause
            for first in (await self._store.call(self._outbox.oldest, 1)).values():
                self._tally.count(first.node, first.source, success=False)
            raise
        self._retries = backoff_delays(_LAST_RETRY_SECONDS)

    async def _sink(self) -> Sink:
        """The Secret is read each time, so a new password needs no restart."""
        destination = await self._resolve()
        if not self._open or self._open[0] != destination:
            self._close()
            self._open = destination, await call_in_daemon_thread(open_sink, destination)
        return self._open[1]

    async def _deliver(self, sink: Sink) -> None:
        deadline = time.monotonic() + _ROUND_SECONDS
        while batches := await self._store.call(self._outbox.oldest, sink.max_batches):
            with redact_unexpected_errors():
                await call_in_daemon_thread(sink.send, list(batches.values()))
            await self._store.call(self._outbox.remove, list(batches))
            for batch in batches.values():
                self._tally.count(batch.node, batch.source, success=True)
                log_completed(batch, self._name)
            sent = sum(len(batch.records()) for batch in batches.values())
            self.backlog = replace(self.backlog, records=max(self.backlog.records - sent, 0))
            if time.monotonic() > deadline:
                self.loop.trigger()
                return
        self.backlog = Backlog()

    def _close(self) -> None:
        opened, self._open = self._open, None
        if opened:
            opened[1].close()
