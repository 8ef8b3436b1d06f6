"""Sends one exporter's batches from the outbox to its sink."""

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
_MAX_RETRY_SECONDS = 30
# A long backlog is sent in rounds, between which it is measured and the Secret is read again.
_ROUND_SECONDS = 5


class ExportWorker:
    """A batch leaves the outbox only after the sink has taken it."""

    def __init__(
        self,
        name: str,
        resolve_destination: Callable[[], Awaitable[Destination]],
        database: AsyncDatabase,
        cluster_id: str,
        max_backlog: int,
        metrics: ExportMetrics,
    ) -> None:
        self.backlog = Backlog()
        self.dropped = 0
        """The number of records that were dropped because the backlog was full."""
        self.loop = ControlLoop(f"exporter {name}", self._step, _IDLE_SECONDS)
        self._name = name
        self._resolve_destination = resolve_destination
        self._database = database
        self._outbox = Outbox(database.database, cluster_id, name)
        self._max_backlog = max_backlog
        self._metrics = metrics
        self._destination: Destination | None = None
        self._sink: Sink | None = None
        self._retry_delays = backoff_delays(_MAX_RETRY_SECONDS)
        self._next_attempt = 0.0

    async def run(self) -> None:
        try:
            await self.loop.run()
        finally:
            self._close_sink()

    async def _step(self) -> None:
        self.backlog, dropped = await self._database.call(self._outbox.trim, self._max_backlog)
        if dropped:
            self.dropped += dropped
            log.error("the backlog is full", extra={"exporter": self._name, "dropped": dropped})
        # New batches trigger a step, so that the backlog is trimmed, but must not cut a back-off short.
        remaining = self._next_attempt - time.monotonic()
        if remaining > 0:
            self.loop.requeue_after(remaining)
            raise GpuyardError(self.loop.problem)
        try:
            await self._send_batches(await self._open_sink())
        except GpuyardError:
            await self._back_off()
            raise
        self._retry_delays = backoff_delays(_MAX_RETRY_SECONDS)

    async def _back_off(self) -> None:
        delay = next(self._retry_delays)
        self.loop.requeue_after(delay)
        self._next_attempt = time.monotonic() + delay
        for batch in (await self._database.call(self._outbox.oldest, 1)).values():
            self._metrics.count(batch.node, batch.source, success=False)

    async def _open_sink(self) -> Sink:
        """The Secret is read each time, so a new password needs no restart."""
        destination = await self._resolve_destination()
        if self._sink is None or destination != self._destination:
            self._close_sink()
            self._sink = await call_in_daemon_thread(open_sink, destination)
            self._destination = destination
        return self._sink

    async def _send_batches(self, sink: Sink) -> None:
        deadline = time.monotonic() + _ROUND_SECONDS
        while batches := await self._database.call(self._outbox.oldest, sink.max_batches):
            with redact_unexpected_errors():
                await call_in_daemon_thread(sink.send, list(batches.values()))
            await self._database.call(self._outbox.remove, list(batches))
            for batch in batches.values():
                self._metrics.count(batch.node, batch.source, success=True)
                log_completed(batch, self._name)
            sent = sum(batch.record_count for batch in batches.values())
            self.backlog = replace(self.backlog, records=max(self.backlog.records - sent, 0))
            if time.monotonic() > deadline:
                self.loop.trigger()
                return
        self.backlog = Backlog()

    def _close_sink(self) -> None:
        sink = self._sink
        self._sink = None
        if sink:
            sink.close()
