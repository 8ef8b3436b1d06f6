"""Reads the structured fields of a log record."""

import logging

_STANDARD = {*vars(logging.makeLogRecord({})), "message"}


def extra_fields(record: logging.LogRecord) -> dict[str, object]:
    """Return the fields that the logging call gave as `extra`."""
    return {name: value for name, value in vars(record).items() if name not in _STANDARD}
