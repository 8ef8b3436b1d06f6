"""Durations and moments as people type them. A time with no zone is in UTC, as all that is printed is."""

import re
import time
from datetime import UTC, datetime

import typer

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = "([0-9]{1,4})([smhdw])"


def parse_duration(text: str, flag: str) -> int:
    if not re.fullmatch(f"({_PART}){{1,5}}", spelt := text.strip().lower()):
        raise typer.BadParameter(f"{text!r:.40} is not like 30d or 1h30m", param_hint=flag)
    return sum(int(count) * _UNITS[unit] for count, unit in re.findall(_PART, spelt))


def parse_time(text: str, flag: str) -> float:
    try:
        if text.strip()[-1:].lower() in _UNITS:
            return time.time() - parse_duration(text, flag)
        found = datetime.fromisoformat(text.strip().upper())
        return found.replace(tzinfo=found.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError, typer.BadParameter):
        raise typer.BadParameter(
            f"{text!r:.40} is not like 30d, 1h30m or 2026-11-01", param_hint=flag
        ) from None


def parse_month(text: str | None) -> tuple[float, float]:
    """Its start and its end. None is this one."""
    try:
        start = datetime.strptime(text.strip() if text else time.strftime("%Y-%m", time.gmtime()), "%Y-%m")
        end = start.replace(year=start.year + start.month // 12, month=start.month % 12 + 1)
    except ValueError:
        raise typer.BadParameter(f"{text!r:.40} is not like 2026-11", param_hint="--month") from None
    return start.replace(tzinfo=UTC).timestamp(), end.replace(tzinfo=UTC).timestamp()
