"""Decides when to push to the OTLP gateway, and what is sent again after a failure.

Metrics are cumulative, so they are never sent again: the next push has newer values. Log lines are sent
again if the OTLP specification calls the failure retryable, and are dropped otherwise.
"""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.resources import Resource
from prometheus_client import Counter, Metric

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp import conversion
from gpuyard.kubeletplugin.metrics.otlp.connection import Accepted, ExportError, Payload, Signal
from gpuyard.kubeletplugin.metrics.otlp.gateway import MAX_REQUEST_SECONDS, GatewayClient
from gpuyard.runtime.metrics import CollectFunction

log = logging.getLogger(__name__)

MAX_LINES = 2000
MAX_BACKOFF_INTERVALS = 4
MAX_RETRY_AFTER_SECONDS = 3600

_LINES_PER_REQUEST = 250
_FINAL_PUSH_SECONDS = 1
_SECONDS_BETWEEN_WARNINGS = 600


class OtlpPusher(logging.Handler):
    """Buffers the agent's log lines, and pushes them and its metrics at each interval."""

    def __init__(self, settings: OtlpSettings, node_name: str, collect_metrics: CollectFunction) -> None:
        super().__init__()
        self.loop = ControlLoop("OTLP", self._push, settings.interval, longest_wait=MAX_REQUEST_SECONDS * 2)
        self._settings = settings
        self._collect_metrics = collect_metrics
        self._gateway = GatewayClient(settings)
        self._resource = Resource(
            {
                "service.name": "gpuyard-agent",
                "service.version": version("gpuyard"),
                "service.instance.id": node_name,
                "k8s.node.name": node_name,
            }
        )
        self._start_ns = time.time_ns()
        self._lines: deque[ReadableLogRecord] = deque(maxlen=MAX_LINES)
        self._unsent_batch: list[ReadableLogRecord] = []
        self._backoff_intervals = 1
        self._throttled: dict[Signal, tuple[float, ExportError]] = {}
        """For each signal, until when the gateway asked us to wait, and the failure in which it did."""
        self._next_warning: dict[Signal, float] = {}
        self._requests = Counter(
            "gpuyard_agent_otlp_requests_total",
            "Requests to the OTLP gateway.",
            ["signal", "result"],
            registry=None,
        )
        self._dropped_lines = Counter(
            "gpuyard_agent_otlp_dropped_log_lines_total",
            "Log lines that the OTLP gateway never got, or rejected.",
            registry=None,
        )
        self._rejected_points = Counter(
            "gpuyard_agent_otlp_rejected_data_points_total",
            "Data points that the OTLP gateway rejected in a partial success.",
            registry=None,
        )
        logging.getLogger("gpuyard").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._lines) == MAX_LINES:
            self._dropped_lines.inc()
        self._lines.append(conversion.to_log_record(self._resource, record))

    def collect(self) -> Iterator[Metric]:
        for counter in (self._dropped_lines, self._rejected_points, self._requests):
            yield from counter.collect()

    async def finish(self) -> None:
        """Send the last log lines if the gateway is working, and disconnect."""
        logging.getLogger("gpuyard").removeHandler(self)
        if not self.loop.problem:
            with suppress(GpuyardError, TimeoutError):
                async with asyncio.timeout(_FINAL_PUSH_SECONDS):
                    await self._push_logs()
        self._gateway.close()

    async def _push(self) -> None:
        """Push both signals. A gateway may accept only one, so a failure of one does not stop the other."""
        failures: dict[str, GpuyardError] = {}
        for signal, push in (("metrics", self._push_metrics), ("logs", self._push_logs)):
            try:
                await push()
            except GpuyardError as error:
                failures[signal] = error
        self.loop.requeue_after(self._next_pause(failures.get("metrics")))
        if failures:
            causes = "; ".join(f"{signal}: {error}" for signal, error in failures.items())
            raise GpuyardError(f"cannot push to {urlsplit(self._settings.endpoint).netloc}: {causes}")

    def _next_pause(self, error: GpuyardError | None) -> float:
        """Back off exponentially while the gateway is unavailable and does not say for how long."""
        if not (isinstance(error, ExportError) and error.retryable and error.retry_after is None):
            self._backoff_intervals = 1
            return self._settings.interval
        self._backoff_intervals = min(self._backoff_intervals * 2, MAX_BACKOFF_INTERVALS)
        # The jitter keeps a fleet from returning to a recovering gateway all at once.
        return self._settings.interval * self._backoff_intervals * random.uniform(0.5, 1)

    async def _push_metrics(self) -> None:
        self._require_not_throttled("metrics")
        families = list(self._collect_metrics())
        # Converting takes longer than preparing a claim, which must not wait for it.
        data = await asyncio.to_thread(
            conversion.to_metrics_data, self._resource, families, self._start_ns, time.time_ns()
        )
        accepted = await self._export("metrics", data)
        self._rejected_points.inc(accepted.rejected)

    async def _push_logs(self) -> None:
        self._require_not_throttled("logs")
        for _ in range(MAX_LINES // _LINES_PER_REQUEST):
            if not self._unsent_batch:
                count = min(len(self._lines), _LINES_PER_REQUEST)
                self._unsent_batch = [self._lines.popleft() for _ in range(count)]
            batch = self._unsent_batch
            if not batch:
                return
            try:
                accepted = await self._export("logs", batch)
            except ExportError as error:
                if not error.retryable:
                    self._dropped_lines.inc(len(batch))
                    self._unsent_batch = []
                raise
            self._dropped_lines.inc(min(accepted.rejected, len(batch)))
            self._unsent_batch = []
            self.loop.report_progress()

    def _require_not_throttled(self, signal: Signal) -> None:
        """Repeat the gateway's last failure, without a request, until its delay has passed."""
        if signal in self._throttled:
            until, error = self._throttled[signal]
            if time.monotonic() < until:
                raise error.with_traceback(None)
            del self._throttled[signal]

    async def _export(self, signal: Signal, payload: Payload) -> Accepted:
        try:
            accepted = await self._gateway.export(payload)
        except GpuyardError as error:
            self._requests.labels(signal, "failure").inc()
            if isinstance(error, ExportError) and error.retry_after:
                until = time.monotonic() + min(error.retry_after, MAX_RETRY_AFTER_SECONDS)
                self._throttled[signal] = (until, error)
            raise
        self._requests.labels(signal, "partial" if accepted.rejected else "success").inc()
        if accepted.rejected or accepted.has_warning:
            self._warn_of_partial_success(signal, accepted)
        return accepted

    def _warn_of_partial_success(self, signal: Signal, accepted: Accepted) -> None:
        """The gateway's own explanation is not quoted, because it may echo a secret header."""
        if time.monotonic() < self._next_warning.get(signal, 0):
            return
        self._next_warning[signal] = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
        if accepted.rejected:
            items = "data points" if signal == "metrics" else "log lines"
            log.warning("the OTLP gateway rejected %d %s; its log may say why", accepted.rejected, items)
        else:
            log.warning("the OTLP gateway accepted the %s with a warning; its log may say why", signal)
