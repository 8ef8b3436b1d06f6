"""Prints a command's result. Only a terminal gets colour and wrapped lines, and nothing is ever cut off."""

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
_EMPTY_CELL = "-"
_MIN_LAST_COLUMN_WIDTH = 24
_ANSI_BOLD = "1"
_ANSI_RED = "31"


def print_result(result: CommandResult, output: Output) -> None:
    if output is Output.JSON:
        print(json.dumps(result.data, indent=2))
    elif result.manifest is not None and output is not Output.CSV:
        print(result.manifest, end="")
    elif output is Output.YAML:
        import yaml

        # The trip through JSON turns enums and Counters into plain values, which safe_dump insists on.
        print(yaml.safe_dump(json.loads(json.dumps(result.data)), sort_keys=False), end="")
    elif output is Output.CSV:
        _print_csv(result)
    else:
        for line in text_lines(result, wide=output is Output.WIDE):
            print(line)


def text_lines(result: CommandResult, *, wide: bool) -> Iterator[str]:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for part in (*result.parts, *result.incomplete_notes):
        if isinstance(part, str):
            yield from _wrap(printable(part), width)
        elif part.shown and part.entries:
            rows = [[_format_cell(cell) for cell in row] for row in part.rows(wide=wide)]
            yield from _table_lines(part.headings(wide=wide), rows, width)


def _print_csv(result: CommandResult) -> None:
    tables = (part for part in result.parts if isinstance(part, Table))
    table = next(tables, None) or Table(result.parts, {"message": str})
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(heading.lower().replace(" ", "_") for heading in table.headings(wide=True))
    writer.writerows(map(_format_csv_cell, row) for row in table.rows(wide=True))
    for note in result.incomplete_notes:  # CSV has no place for a note.
        print(printable(note), file=sys.stderr)


def _format_csv_cell(cell: object) -> object:
    if isinstance(cell, float):
        return f"{cell:.6f}".rstrip("0").rstrip(".")
    if cell is None or isinstance(cell, int):
        return cell
    return escape_csv_formula(printable(str(cell)))


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:,.2f}"
    text = _EMPTY_CELL if cell in (None, "") else printable(str(cell))
    return RedText(text) if isinstance(cell, RedText) else text


def _wrap(text: str, width: int) -> list[str]:
    if len(text) <= width:
        return [text]
    indent = text[: len(text) - len(text.lstrip())] + _GAP
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _table_lines(headings: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """Align the columns, and wrap the last one. rich would take seconds to do that for thousands of rows."""
    *widths, last_width = (max(map(len, column)) for column in zip(headings, *rows, strict=True))
    indent = sum(widths) + len(_GAP) * len(widths)
    if width - indent < min(last_width, _MIN_LAST_COLUMN_WIDTH):
        yield from _block_lines(headings, rows, width)
        return
    for row in (headings, *rows):
        *cells, last_cell = row
        first_line, *continuation = [line.strip() for line in _wrap(last_cell, width - indent)]
        padded = [_colour(cell) + " " * (size - len(cell)) for cell, size in zip(cells, widths, strict=True)]
        line = _GAP.join((*padded, first_line if continuation else _colour(last_cell)))
        yield _with_style(line, _ANSI_BOLD) if row is headings else line
        for text in continuation:
            yield " " * indent + text


def _block_lines(headings: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """Show each row as a block with a line for each cell, for a terminal that is too narrow for the table."""
    heading_width = max(map(len, headings))
    for number, row in enumerate(rows):
        if number > 0:
            yield ""
        for heading, cell in zip(headings, row, strict=True):
            if cell != _EMPTY_CELL:
                yield from _wrap(f"{heading:{heading_width}}{_GAP}{cell}", width)


def _colour(cell: str) -> str:
    return _with_style(cell, _ANSI_RED) if isinstance(cell, RedText) else cell


def _with_style(text: str, ansi_code: str) -> str:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not sys.stdout.isatty():
        return text
    return f"\x1b[{ansi_code}m{text}\x1b[0m"
