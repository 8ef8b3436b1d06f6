"""The agent's client for the OTLP gateway, which follows rotated credentials without a restart."""

import asyncio
import threading

from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp import credentials
from gpuyard.kubeletplugin.metrics.otlp.connection import (
    TIMEOUT_SECONDS,
    Accepted,
    ExportError,
    GatewayConnection,
    Payload,
)
from gpuyard.kubeletplugin.metrics.otlp.credentials import Credentials
from gpuyard.runtime.threads import call_in_daemon_thread

MAX_REQUEST_SECONDS = TIMEOUT_SECONDS + 2
"""The HTTP exporter's timeout is for each read, so a response that trickles in needs this limit too."""


class GatewayClient:
    def __init__(self, settings: OtlpSettings) -> None:
        self._settings = settings
        self._connection: GatewayConnection | None = None
        self._credentials: Credentials | None = None
        self._request_lock = threading.Lock()

    async def export(self, payload: Payload) -> Accepted:
        """Make one request.

        It raises ExportError if the request fails, and another GpuyardError if the credentials or the
        proxy setting cannot be used.
        """
        try:
            async with asyncio.timeout(MAX_REQUEST_SECONDS):
                # The exporters block, and a silent gateway must hold up neither a pod nor the agent's exit.
                return await call_in_daemon_thread(self._export, payload)
        except TimeoutError:
            raise ExportError(f"no answer within {TIMEOUT_SECONDS} s", retryable=True) from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _export(self, payload: Payload) -> Accepted:
        if not self._request_lock.acquire(blocking=False):
            raise ExportError("an earlier request is still waiting for its answer", retryable=True)
        try:
            return self._current_connection().export(payload)
        except ExportError as error:
            # gRPC keeps using a connection that has gone silent, as after the gateway's node has died.
            if self._settings.grpc and error.retryable and error.retry_after is None:
                self.close()
            raise
        finally:
            self._request_lock.release()

    def _current_connection(self) -> GatewayConnection:
        """Read the credentials' files, and connect anew if they have changed."""
        current = credentials.load(self._settings)
        if not self._connection or current != self._credentials:
            self.close()
            self._connection = _connect(self._settings, current)
            self._credentials = current
        return self._connection


def _connect(settings: OtlpSettings, current: Credentials) -> GatewayConnection:
    # Each protocol's exporter costs memory, so only the one in use is imported.
    if settings.grpc:
        from gpuyard.kubeletplugin.metrics.otlp.over_grpc import GrpcConnection

        return GrpcConnection(settings, current)
    from gpuyard.kubeletplugin.metrics.otlp.over_http import HttpConnection

    return HttpConnection(settings, current)
