"""What a command has to say, for a program and for a person."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard.kube.client import Json


@dataclass(frozen=True)
class Answer:
    data: Json
    lines: Sequence[str]
    bad: bool = False
    """Whether the command exits with 1."""


def table(*rows: Sequence[object]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "   ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]


def duration(seconds: float) -> str:
    hours, minutes = divmod(int(max(seconds, 0)) // 60, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m" if minutes else f"{int(max(seconds, 0))}s"
