"""The interface of a destination for exported serials, and the function that opens one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from gpuyard.api.errors import GpuyardError
from gpuyard.domain import export_destinations
from gpuyard.inventory.serial_records import SerialBatch

log = logging.getLogger(__name__)


class Sink(Protocol):
    """Each call ends in bounded time, and no GpuyardError that it raises quotes a secret."""

    max_batches: int
    """The most batches that one call of `send` should be given."""

    def send(self, batches: Sequence[SerialBatch]) -> None:
        """Deliver the batches. This may be called from several threads, and again with the same batches."""

    def close(self) -> None: ...


@contextmanager
def redact_unexpected_errors() -> Iterator[None]:
    """Turn an unexpected exception into a retryable error, without its text, which may hold a secret."""
    try:
        yield
    except GpuyardError:
        raise
    except Exception as error:
        error_type = type(error)
        raise GpuyardError(
            f"the exporter failed with {error_type.__module__}.{error_type.__name__}"
        ) from None


@redact_unexpected_errors()
def open_sink(destination: export_destinations.Destination) -> Sink:
    match destination:
        case export_destinations.Stdout():
            from gpuyard.inventory.sinks.stdout import StdoutSink

            return StdoutSink()
        case export_destinations.Http():
            from gpuyard.inventory.sinks.http import HttpSink

            return HttpSink(destination)
        case export_destinations.Postgres():
            from gpuyard.inventory.sinks.postgres import PostgresSink

            return PostgresSink(destination)
        case export_destinations.S3():
            from gpuyard.inventory.sinks.s3 import S3Sink

            return S3Sink(destination)


def log_completed(batch: SerialBatch, exporter: str) -> None:
    log.info(
        "export completed", extra={"exporter": exporter, "node": batch.node, "records": batch.record_count}
    )
