"""Parses the durations and times that people type. A time without a zone is in UTC, like the output."""

import re
import time
from datetime import UTC, datetime

import typer

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_TERM = "([0-9]{1,4})([smhdw])"

TIME_HELP = "Give a duration before now, such as 30d or 1h30m, or a UTC time, such as 2026-11-01."


def parse_duration(text: str, flag: str) -> int:
    """Return the duration in seconds. `flag` is named in the error."""
    normalized = text.strip().lower()
    if not re.fullmatch(f"({_TERM}){{1,5}}", normalized):
        raise typer.BadParameter(f"{text!r:.40} is not a duration such as 30d or 1h30m", param_hint=flag)
    return sum(int(count) * _SECONDS_PER_UNIT[unit] for count, unit in re.findall(_TERM, normalized))


def parse_time(text: str, flag: str) -> float:
    """Parse an ISO 8601 time or a duration before now, and return seconds since 1970."""
    try:
        if text.strip()[-1:].lower() in _SECONDS_PER_UNIT:
            return time.time() - parse_duration(text, flag)
        moment = datetime.fromisoformat(text.strip().upper())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError, typer.BadParameter):
        raise typer.BadParameter(
            f"{text!r:.40} is neither a duration such as 30d or 1h30m, nor a time such as 2026-11-01",
            param_hint=flag,
        ) from None


def parse_month(text: str | None) -> tuple[float, float]:
    """Return the start and the end of the month in seconds since 1970. None means the current month."""
    try:
        start = datetime.strptime(text.strip() if text else time.strftime("%Y-%m", time.gmtime()), "%Y-%m")
        end = start.replace(year=start.year + start.month // 12, month=start.month % 12 + 1)
    except ValueError:
        raise typer.BadParameter(
            f"{text!r:.40} is not a month such as 2026-11", param_hint="--month"
        ) from None
    return start.replace(tzinfo=UTC).timestamp(), end.replace(tzinfo=UTC).timestamp()
