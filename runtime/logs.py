"""The fields of a log line."""

import logging

_STANDARD = {*vars(logging.makeLogRecord({})), "message"}


def extra_fields(record: logging.LogRecord) -> dict[str, object]:
    """Those that were given as `extra`."""
    return {name: value for name, value in vars(record).items() if name not in _STANDARD}
