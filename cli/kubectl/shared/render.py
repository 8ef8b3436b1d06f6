"""Prints an answer. Only a terminal gets colour and folding, and nothing is ever cut."""

import csv
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

from gpuyard.cli.kubectl.shared.output import CommandResult, Output, RedText, Table
from gpuyard.domain.text import escape_csv_formula, printable

_GAP = "  "
_NARROWEST = 24
_BOLD, _RED = "1", "31"


def print_result(answer: CommandResult, output: Output) -> None:
    if output is Output.JSON:
        print(json.dumps(answer.data, indent=2))
    elif output is Output.YAML:
        import yaml

        print(yaml.safe_dump(json.loads(json.dumps(answer.data)), sort_keys=False), end="")
    elif output is Output.CSV:
        table = next((part for part in answer.parts if isinstance(part, Table)), None)
        head, *rows = (table or Table(answer.parts, {"message": str})).rows(wide=True)
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(str(name).lower().replace(" ", "_") for name in head)
        writer.writerows(map(_for_a_sheet, row) for row in rows)
        for line in answer.incomplete_notes:  # A sheet has no place for it.
            print(printable(line), file=sys.stderr)
    else:
        for line in lines(answer, wide=output is Output.WIDE):
            print(line)


def lines(answer: CommandResult, *, wide: bool) -> Iterator[str]:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for part in (*answer.parts, *answer.incomplete_notes):
        if isinstance(part, str):
            yield from _folded(printable(part), width)
        elif part.shown and part.entries:
            yield from _table([list(map(_text, row)) for row in part.rows(wide=wide)], width)


def _for_a_sheet(cell: object) -> object:
    if isinstance(cell, float):
        return f"{cell:.6f}".rstrip("0").rstrip(".")
    return cell if cell is None or isinstance(cell, int) else escape_csv_formula(printable(str(cell)))


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:,.2f}"
    text = "-" if cell in (None, "") else printable(str(cell))
    return RedText(text) if isinstance(cell, RedText) else text


def _folded(text: str, width: int) -> list[str]:
    if len(text) <= width:
        return [text]
    indent = text[: len(text) - len(text.lstrip())] + _GAP
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _table(rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """Padded by hand, as rich takes seconds over thousands of rows. The last column is the one that folds."""
    *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    indent = sum(widths) + len(_GAP) * len(widths)
    if width - indent < min(last, _NARROWEST):
        yield from _blocks(rows, width)
        return
    for number, (*cells, text) in enumerate(rows):
        first, *more = [own.strip() for own in _folded(text, width - indent)]
        padded = (_painted(cell) + " " * (own - len(cell)) for cell, own in zip(cells, widths, strict=True))
        line = _GAP.join((*padded, first if more else _painted(text)))
        yield line if number else _paint(line, _BOLD)
        yield from (" " * indent + own for own in more)


def _blocks(rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    longest = max(map(len, rows[0]))
    for number, row in enumerate(rows[1:]):
        yield from [""] * bool(number)
        for name, cell in zip(rows[0], row, strict=True):
            yield from _folded(f"{name:{longest}}{_GAP}{cell}", width) if cell != "-" else ()


def _painted(cell: str) -> str:
    return _paint(cell, _RED) if isinstance(cell, RedText) else cell


def _paint(text: str, code: str) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not sys.stdout.isatty()
    return text if plain else f"\x1b[{code}m{text}\x1b[0m"
