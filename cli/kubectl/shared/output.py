"""What a command has to say, for a program and for a person."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from gpuyard.api.history import INCOMPLETE_PREFIX
from gpuyard.domain.text import join_truncated

Entry = Mapping[str, Any]
Cell = str | Callable[[Any], object]
"""A key of the entry, or a function of it."""

_NAMED = 5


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
    """A cell that is shown in red."""


@dataclass(frozen=True)
class Table:
    """A column whose name starts with `+` is shown only when wide, and in CSV. With no entry, none is."""

    entries: Sequence[Any]
    columns: Mapping[str, Cell]
    shown: bool = True
    """False if it is only for CSV, and the lines say the same."""

    def rows(self, *, wide: bool) -> list[list[object]]:
        cells = {name.lstrip("+"): cell for name, cell in self.columns.items() if wide or name[0] != "+"}
        body = (
            [e.get(cell) if isinstance(cell, str) else cell(e) for cell in cells.values()]
            for e in self.entries
        )
        return [[*cells], *body]


@dataclass(frozen=True)
class CommandResult:
    data: Entry
    parts: Sequence[str | Table]
    """CSV has the first table."""
    found_problem: bool = False

    @property
    def incomplete_notes(self) -> list[str]:
        """The lines that say what an answer from the history may lack."""
        return [f"{INCOMPLETE_PREFIX} {each['message']}" for each in self.data.get("incomplete", ())]


def format_duration(seconds: float) -> str:
    hours, minutes = divmod(int(max(seconds, 0)) // 60, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m" if minutes else f"{int(max(seconds, 0))}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Iterable[str]) -> str:
    return join_truncated(sorted(set(names)), _NAMED)
