"""Edits TOML and JSON config files so that everything else in them stays, and the edit can be undone."""

import json
import re
import tomllib
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import MAX_DEPTH, is_too_deep

MAX_BYTES = 2**20
# tomllib's time and memory grow with the square of the number of parts in a dotted key.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_TOO_LONG_KEY = re.compile(rf"(?m)(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_DEPTH}}}")
# Only the comment is captured. Strings are matched so that a # inside one is not taken for a comment.
_STRING_OR_COMMENT = re.compile(
    r"""(?s)"{3}(?:[^\\]|\\.)*?"{3,5}|'{3}.*?'{3,5}|"(?:[^"\\]|\\.)*+"|'[^']*+'|(#[^\r\n]*+)"""
)

Document = dict[str, Any]
Key = tuple[str, ...]


@dataclass(frozen=True)
class Edit:
    """A change of one setting. The fields are stored under these names in the undo file."""

    key: Sequence[str]
    value: Any
    """The new value. None removes the setting."""
    before: Any = None
    existing: int = 0
    """How many of the tables that lead to the key existed before. Undoing removes the others if empty."""


def parse(data: bytes, name: str) -> Document:
    """Parse JSON if `name` ends in .json, and otherwise TOML."""
    if len(data) > MAX_BYTES:
        raise GpuyardError(f"{name} is larger than {MAX_BYTES // 2**20} MiB")
    wrong_shape = GpuyardError(f"{name} must be a table of settings, {MAX_DEPTH} levels deep at most")
    text = _decode(data)
    if _TOO_LONG_KEY.search(text):
        raise wrong_shape
    try:
        if _is_json(name):
            document = json.loads(text.strip() or "{}", object_pairs_hook=_refuse_duplicate_keys)
        else:
            document = tomllib.loads(text)
    except ValueError as error:
        raise GpuyardError(f"{name} cannot be read: {error}") from None
    except RecursionError:
        raise wrong_shape from None
    if not isinstance(document, dict) or is_too_deep(document):
        raise wrong_shape
    return document


def read(path: Path) -> Document:
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1), path.name)


def find(document: Any, key: Sequence[str]) -> Any:
    """Return the value at that key, or None if there is none."""
    for part in key:
        document = document.get(part) if isinstance(document, dict) else None
    return document


def leaves(document: Document, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield each value that is not a table, with its whole key."""
    for name, value in document.items():
        if isinstance(value, dict):
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def merged(*layers: Document) -> Document:
    """Return a copy in which a later layer's value wins, and tables of the same name are merged."""
    result: Document = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict):
                below = result.get(name)
                result[name] = merged(below if isinstance(below, dict) else {}, value)
            else:
                result[name] = value
    return result


def table_values(document: Document, key: Key, table: Document) -> dict[Key, Any]:
    """Return the values that put `table` at `key`.

    A table that already exists is edited value by value, so that it keeps its comments and its other keys.
    """
    return dict(leaves(table, key)) if find(document, key) is not None else {key: table}


def plan_edits(document: Document, values: dict[Key, Any]) -> list[Edit]:
    """Return an edit for each of the values that the document does not already have."""
    edits = []
    for key, value in values.items():
        before = find(document, key)
        if before != value:
            existing_tables = sum(find(document, key[:depth]) is not None for depth in range(1, len(key)))
            edits.append(Edit(key, value, before, existing_tables))
    return edits


def plan_undo(document: Document, edits: Sequence[Edit]) -> list[Edit]:
    """Return the edits that undo these. A value that someone has changed since is theirs, and stays."""
    return [
        Edit(edit.key, edit.before, None, edit.existing)
        for edit in edits
        if find(document, edit.key) == edit.value
    ]


def rewrite(data: bytes, name: str, edits: Sequence[Edit]) -> bytes:
    """Apply the edits to a file's content, and keep every byte of its other values and of its comments.

    The result is parsed again, and accepted only if it means exactly what was intended.
    """
    if not edits:
        return data
    intended = parse(data, name)
    _apply(intended, edits)
    writers = [_write_json] if _is_json(name) else [_write_toml_in_place, _write_toml_afresh]
    for write in writers:
        with suppress(GpuyardError, ValueError, TypeError, KeyError, tomlkit.exceptions.TOMLKitError):
            result = write(_decode(data), edits, intended).encode(errors="surrogateescape")
            if parse(result, name) == intended:
                return result
    raise GpuyardError(f"{name} cannot be edited without changing its other settings, so it is left as it is")


def _is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def _decode(data: bytes) -> str:
    """A byte that is not UTF-8 becomes a lone surrogate, which `rewrite` turns back into that byte."""
    return data.decode("utf-8-sig", errors="surrogateescape")


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> Document:
    """Docker merges two tables of the same name, whereas an edit would keep only the last."""
    table: Document = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"it has the key {key!r:.60} twice")
        table[key] = value
    return table


def _write_json(text: str, edits: Sequence[Edit], intended: Document) -> str:
    has_raw_bytes = re.search("[\udc80-\udcff]", text) is not None
    if has_raw_bytes and re.search(r"(?i)\\udc[89a-f]", text):
        raise ValueError("an escaped surrogate and a byte that is not UTF-8 are read alike")
    return json.dumps(intended, indent=4, ensure_ascii=not has_raw_bytes) + "\n"


def _write_toml_in_place(text: str, edits: Sequence[Edit], intended: Document) -> str:
    styled = tomlkit.parse(text)
    _apply(styled, edits)
    result = tomlkit.dumps(styled)
    # tomlkit drops the comments of a table that it removes, so those move to the top.
    return _lost_comments(text, result) + result


def _write_toml_afresh(text: str, edits: Sequence[Edit], intended: Document) -> str:
    """tomlkit cannot edit every mix of dotted keys, inline tables and tables that are out of order."""
    return _lost_comments(text, "") + tomlkit.dumps(intended)


def _lost_comments(before: str, after: str) -> str:
    kept = set(_STRING_OR_COMMENT.findall(after))
    comments = filter(None, _STRING_OR_COMMENT.findall(before))
    return "".join(f"{comment}\n" for comment in comments if comment not in kept)


def _apply(document: MutableMapping[str, Any], edits: Sequence[Edit]) -> None:
    for edit in edits:
        *parents, name = edit.key
        tables = [document]
        for part in parents:
            if part not in tables[-1]:
                tables[-1][part] = {}
            table = tables[-1][part]
            if not isinstance(table, MutableMapping):
                raise GpuyardError(f"{'.'.join(edit.key)} cannot be set, as {part} is not a table")
            tables.append(table)
        if edit.value is not None:
            tables[-1][name] = edit.value
            continue
        tables[-1].pop(name, None)
        # Remove the tables that were created for this setting, from the innermost one outwards.
        for depth in range(len(parents), edit.existing, -1):
            if not tables[depth]:
                del tables[depth - 1][parents[depth - 1]]
