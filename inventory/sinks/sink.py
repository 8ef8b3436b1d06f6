"""What a sink is, and the one for each destination."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from gpuyard.api import exporters
from gpuyard.api.errors import GpuyardError
from gpuyard.inventory.records import Batch

log = logging.getLogger(__name__)


class Sink(Protocol):
    """Each call ends in bounded time. Its GpuyardError holds no secret."""

    appetite: int
    """How many batches `send` should be given at most."""

    def send(self, batches: Sequence[Batch]) -> None:
        """It may be called from several threads, and again with the same batches."""

    def close(self) -> None: ...


@contextmanager
def guarded() -> Iterator[None]:
    """A library's surprise is a failed try like any other. Its text might hold a secret."""
    try:
        yield
    except GpuyardError:
        raise
    except Exception as error:
        kind = type(error)
        raise GpuyardError(f"the exporter failed with {kind.__module__}.{kind.__name__}") from None


@guarded()
def open_sink(destination: exporters.Destination) -> Sink:
    match destination:
        case exporters.Stdout():
            from gpuyard.inventory.sinks.stdout import StdoutSink

            return StdoutSink()
        case exporters.Http():
            from gpuyard.inventory.sinks.http import HttpSink

            return HttpSink(destination)
        case exporters.Postgres():
            from gpuyard.inventory.sinks.postgres import PostgresSink

            return PostgresSink(destination)
        case exporters.S3():
            from gpuyard.inventory.sinks.s3 import S3Sink

            return S3Sink(destination)


def log_completed(batch: Batch, exporter: str) -> None:
    log.info(
        "export completed", extra={"exporter": exporter, "node": batch.node, "records": len(batch.records())}
    )
