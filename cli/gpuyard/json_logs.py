"""Writes a daemon's log to standard error, as one JSON object on each line."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.runtime.logs import extra_fields

log = logging.getLogger(__name__)


class _JsonFormatter(logging.Formatter):
    def __init__(self, fields: Mapping[str, str]) -> None:
        super().__init__()
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname,
            "msg": record.getMessage(),
            **self._fields,
            **extra_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


@contextmanager
def json_logging(level: str, **fields: str) -> Iterator[None]:
    """Set up the log, with `fields` on every line. An exception is logged too, and exits with 1."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(fields))
    # Libraries stay at WARNING, because below that level some of them log credentials.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("gpuyard").setLevel(level.upper())
    logging.captureWarnings(True)
    try:
        yield
    except typer.Exit:
        raise
    except Exception as caught:
        error = caught
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        log.error("%s", error, exc_info=not isinstance(error, GpuyardError | OSError))
        raise typer.Exit(1) from None
