"""The result of a command, as data for programs and as text and tables for people."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from gpuyard.api.history import INCOMPLETE_PREFIX
from gpuyard.domain.text import join_truncated

Entry = Mapping[str, Any]
Cell = str | Callable[[Any], object]
"""Says how a column gets its value from an entry: by this key, or by calling this function."""

_MAX_NAMES = 5


class Output(StrEnum):
    TABLE = "table"
    WIDE = "wide"
    JSON = "json"
    YAML = "yaml"
    CSV = "csv"

    @property
    def is_for_people(self) -> bool:
        return self in (Output.TABLE, Output.WIDE)


class RedText(str):
    """A cell that a terminal shows in red."""


@dataclass(frozen=True)
class Table:
    """A table with a row for each entry. If it has no entries, people are not shown its headings either."""

    entries: Sequence[Any]
    columns: Mapping[str, Cell]
    """Scripts rely on the headings, and on the CSV column names that follow from them."""
    shown: bool = True
    """False if the table is only for CSV, because the result's lines of text already tell people the same."""
    wide_only: Collection[str] = ()
    """The headings of the columns that appear only with `-o wide` and in CSV."""

    def headings(self, *, wide: bool) -> list[str]:
        return [heading for heading in self.columns if wide or heading not in self.wide_only]

    def rows(self, *, wide: bool) -> list[list[object]]:
        cells = [self.columns[heading] for heading in self.headings(wide=wide)]
        return [
            [entry.get(cell) if isinstance(cell, str) else cell(entry) for cell in cells]
            for entry in self.entries
        ]


@dataclass(frozen=True)
class CommandResult:
    data: Entry
    """What `-o json` and `-o yaml` print."""
    parts: Sequence[str | Table]
    """The lines and tables that people see. `-o csv` prints the first table."""
    found_problem: bool = False
    manifest: str | None = None
    """YAML that is printed exactly as it is, in every format but JSON and CSV."""

    @property
    def incomplete_notes(self) -> list[str]:
        """The lines that say what an answer from the history may lack."""
        return [f"{INCOMPLETE_PREFIX} {gap['message']}" for gap in self.data.get("incomplete", ())]


def format_duration(seconds: float) -> str:
    """Format a duration the way kubectl formats an age, such as 3d4h, 2h05m or 40s."""
    whole_seconds = int(max(seconds, 0))
    hours, minutes = divmod(whole_seconds // 60, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m" if minutes else f"{whole_seconds}s"


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, such as "1 GPU" or "8,000 GPUs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def join_names(names: Iterable[str]) -> str:
    """List the first few distinct names in order, and say how many more there are."""
    return join_truncated(sorted(set(names)), _MAX_NAMES)
