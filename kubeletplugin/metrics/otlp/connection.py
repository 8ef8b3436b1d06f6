"""Sends one request through OpenTelemetry's exporters, and returns what the gateway answered.

The exporters return only success or failure. They ignore a partial success, forget a requested delay that
is longer than their timeout, and log the gateway's error text, which may echo a secret header. So each
protocol's subclass records the gateway's response and turns off the exporter's retries. The pusher then
applies the OTLP specification's retry rules, in the same way for both protocols.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.logs.export import LogRecordExporter
from opentelemetry.sdk.metrics.export import MetricExporter, MetricsData

from gpuyard.api.errors import GpuyardError

Signal = Literal["metrics", "logs"]
Payload = MetricsData | Sequence[ReadableLogRecord]

TIMEOUT_SECONDS = 10

# These libraries quote the gateway's responses in their logs, so those are turned off at every level.
for _library in ("opentelemetry", "urllib3"):
    logging.getLogger(_library).setLevel(logging.CRITICAL + 1)


class ExportError(GpuyardError):
    """A request failed. The message never quotes the gateway's response."""

    def __init__(self, message: str, *, retryable: bool, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        """Whether the specification allows the same data to be sent again."""
        self.retry_after = retry_after
        """The seconds for which the gateway asked us to wait, if it did."""


@dataclass(frozen=True)
class Accepted:
    """The gateway took the request, though perhaps not all of it."""

    rejected: int = 0
    """The number of data points or log records that it rejected."""
    has_warning: bool = False

    @classmethod
    def from_response(cls, response: ExportMetricsServiceResponse | ExportLogsServiceResponse) -> "Accepted":
        if isinstance(response, ExportMetricsServiceResponse):
            rejected = response.partial_success.rejected_data_points
        else:
            rejected = response.partial_success.rejected_log_records
        return cls(max(rejected, 0), bool(response.partial_success.error_message))


class GatewayConnection(ABC):
    """The exporters of both signals, for one set of credentials. Its methods block."""

    def __init__(self, metric_exporter: MetricExporter, log_exporter: LogRecordExporter) -> None:
        self._metric_exporter = metric_exporter
        self._log_exporter = log_exporter

    def export(self, payload: Payload) -> Accepted:
        """Make one request, and raise ExportError if it fails. Only one call may run at a time."""
        try:
            if isinstance(payload, MetricsData):
                self._metric_exporter.export(payload)
            else:
                self._log_exporter.export(payload)
        except Exception as error:  # The exception's text might hold a header.
            message = f"the exporter failed with {type(error).__name__}"
            outcome = self._take_outcome() or ExportError(message, retryable=False)
        else:
            outcome = self._take_outcome() or ExportError("the exporter sent no request", retryable=False)
        if isinstance(outcome, ExportError):
            raise outcome
        return outcome

    def close(self) -> None:
        self._metric_exporter.shutdown()
        self._log_exporter.shutdown()

    @abstractmethod
    def _take_outcome(self) -> Accepted | ExportError | None:
        """Return the outcome of the last request and forget it, or None if no request was made."""
