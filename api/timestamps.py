"""Converts between seconds since 1970 and the RFC 3339 timestamps that Kubernetes uses."""

import time
from datetime import UTC, datetime


def timestamp(seconds: float | None = None) -> str:
    """Return a time, or else the present, in the form that Kubernetes uses."""
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_timestamp(text: str | None) -> float:
    """Return 0 for a timestamp that is absent. The API server also stores `t` and `z` in lower case."""
    return datetime.fromisoformat(text.upper()).timestamp() if text else 0
