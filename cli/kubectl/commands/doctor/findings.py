"""The result of one check. Its fields are keys in the JSON output."""

from dataclasses import dataclass
from enum import StrEnum


class Result(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    message: str
    fix: str = ""
