"""What a sink is, and the one for each destination."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from gpuyard.api.errors import GpuyardError
from gpuyard.domain import export_destinations
from gpuyard.inventory.serial_records import SerialBatch

log = logging.getLogger(__name__)


class Sink(Protocol):
    """Each call ends in bounded time. Its GpuyardError holds no secret."""

    max_batches: int
    """How many batches `send` should be given at most."""

    def send(self, batches: Sequence[SerialBatch]) -> None:
        """It may be called from several threads, and again with the same batches."""

    def close(self) -> None: ...


@contextmanager
def redact_unexpected_errors() -> Iterator[None]:
    """A library's surprise is a failed try like any other. Its text might hold a secret."""
    try:
        yield
    except GpuyardError:
        raise
    except Exception as error:
        kind = type(error)
        raise GpuyardError(f"the exporter failed with {kind.__module__}.{kind.__name__}") from None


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
        "export completed", extra={"exporter": exporter, "node": batch.node, "records": len(batch.records())}
    )
