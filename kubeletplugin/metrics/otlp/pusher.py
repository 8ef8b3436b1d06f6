"""When to push, and what is kept while the gateway is away: no metrics, and the newest log lines."""

import asyncio
import logging
import ssl
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.telemetry import Family, Series
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp import credentials, messages
from gpuyard.kubeletplugin.metrics.otlp.credentials import Credentials
from gpuyard.kubeletplugin.metrics.otlp.transports import (
    TIMEOUT_SECONDS,
    Grpc,
    Http,
    Signal,
    Transport,
    Unwanted,
)

MAX_LINES = 2000

_LINES_AT_ONCE = 250
_FAREWELL_SECONDS = 1
_DROPPED = Family(
    "gpuyard_agent_otlp_dropped_log_lines_total", "counter", "Lines that the gateway never got."
)
_PUSHES = Family("gpuyard_agent_otlp_requests_total", "counter", "Requests to the gateway.")


class OtlpPusher(logging.Handler):
    def __init__(self, settings: OtlpSettings, node: str, series: Callable[[], Iterable[Series]]) -> None:
        super().__init__()
        self.loop = ControlLoop("OTLP", self._push, settings.interval, longest_wait=TIMEOUT_SECONDS * 2)
        self._settings = settings
        self._series = series
        self._resource = {
            "service.name": "gpuyard-agent",
            "service.version": version("gpuyard"),
            "service.instance.id": node,
            "k8s.node.name": node,
        }
        self._began = time.time_ns()
        self._lines: deque[LogRecord] = deque(maxlen=MAX_LINES)
        self._batch: list[LogRecord] = []
        self._dropped = 0
        self._requests: Counter[tuple[Signal, str]] = Counter()
        self._contexts: dict[Credentials, ssl.SSLContext] = {}
        self._open: tuple[Credentials, Transport] | None = None
        logging.getLogger("gpuyard").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._dropped += len(self._lines) == MAX_LINES
        self._lines.append(messages.log_record(record))

    def series(self) -> Iterator[Series]:
        yield _DROPPED, {}, self._dropped
        for (signal, result), count in self._requests.items():
            yield _PUSHES, {"signal": signal, "result": result}, count

    async def finish(self) -> None:
        logging.getLogger("gpuyard").removeHandler(self)
        with suppress(GpuyardError, TimeoutError):
            async with asyncio.timeout(0 if self.loop.problem else _FAREWELL_SECONDS):
                await self._push_logs()
        await self._disconnect()

    async def _push(self) -> None:
        """A gateway may take only one of the two."""
        self.loop.requeue_after(self._settings.interval)
        failures = []
        for signal, push in (("metrics", self._push_metrics), ("logs", self._push_logs)):
            try:
                await push()
            except GpuyardError as error:
                failures.append(f"{signal}: {error}")
                await self._disconnect()
        if failures:
            raise GpuyardError(
                f"cannot push to {urlsplit(self._settings.endpoint).netloc}: {'; '.join(failures)}"
            )

    async def _push_metrics(self) -> None:
        series = list(self._series())

        def encode() -> bytes:
            return messages.metrics_request(
                self._resource, series, self._began, time.time_ns()
            ).SerializeToString()

        await self._send("metrics", await asyncio.to_thread(encode))

    async def _push_logs(self) -> None:
        for _ in range(MAX_LINES // _LINES_AT_ONCE):
            self._batch = self._batch or [
                self._lines.popleft() for _ in range(min(len(self._lines), _LINES_AT_ONCE))
            ]
            if not self._batch:
                return
            try:
                await self._send(
                    "logs", messages.logs_request(self._resource, self._batch).SerializeToString()
                )
            except Unwanted:
                self._dropped, self._batch = self._dropped + len(self._batch), []
                raise
            self._batch = []
            self.loop.report_progress()

    async def _send(self, signal: Signal, body: bytes) -> None:
        try:
            current = credentials.load(self._settings)
            if not self._open or self._open[0] != current:
                await self._disconnect()
                transport = Grpc if self._settings.grpc else Http
                self._open = current, transport(self._settings, current, await self._tls(current))
            await self._open[1].send(signal, body)
        except GpuyardError:
            self._requests[signal, "failure"] += 1
            raise
        self._requests[signal, "success"] += 1

    async def _tls(self, current: Credentials) -> ssl.SSLContext | None:
        """Loading the authorities takes longer than several prepares."""
        if urlsplit(self._settings.endpoint).scheme == "https" and current not in self._contexts:
            self._contexts = {
                current: await asyncio.to_thread(current.context, verify=not self._settings.skip_verify)
            }
        return self._contexts.get(current)

    async def _disconnect(self) -> None:
        opened, self._open = self._open, None
        if opened:
            await opened[1].close()
