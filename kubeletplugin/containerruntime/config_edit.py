"""Edits of TOML and JSON settings that leave the rest as it is, and can be undone."""

import codecs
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
# tomllib's time and memory grow with the square of a dotted key's parts.
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?m)(?:^|[\[{{,])(?:{_PART}\.){{{MAX_DEPTH}}}")
# A string is matched too, so that a # inside it is not taken for a comment.
_STRING_OR_COMMENT = re.compile(
    r"""(?s)"{3}(?:[^\\]|\\.)*?"{3,5}|'{3}.*?'{3,5}|"(?:[^"\\]|\\.)*+"|'[^']*+'|(#[^\r\n]*+)"""
)

Document = dict[str, Any]
Key = tuple[str, ...]


@dataclass(frozen=True)
class Edit:
    key: Sequence[str]
    value: Any
    """None removes it."""
    before: Any = None
    existing: int = 0
    """How many of the tables on the way to it were there."""


def parse(data: bytes, name: str) -> Document:
    if len(data) > MAX_BYTES:
        raise GpuyardError(f"{name} is larger than {MAX_BYTES // 2**20} MiB")
    try:
        if _LONG_KEY.search(text := _decode(data)):
            raise RecursionError
        if _is_json(name):
            document = json.loads(text.strip() or "{}", object_pairs_hook=_table)
        else:
            document = tomllib.loads(text)
        if isinstance(document, dict) and not is_too_deep(document):
            return document
    except ValueError as error:
        raise GpuyardError(f"{name} cannot be read: {error}") from None
    except RecursionError:
        pass
    raise GpuyardError(f"{name} must be a table of settings, {MAX_DEPTH} levels deep at most")


def _is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def _table(pairs: list[tuple[str, Any]]) -> Document:
    """Docker would merge two tables of one name, of which an edit would keep only the last."""
    table: Document = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"it has the key {key!r:.60} twice")
        table[key] = value
    return table


def _decode(data: bytes) -> str:
    """A byte that is not UTF-8 becomes a lone surrogate, which `_encode` turns into that byte again."""
    encoding = json.detect_encoding(data)
    if encoding.startswith("utf-8"):
        return data.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape")
    return data.decode(encoding)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def read(path: Path) -> Document:
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1), path.name)


def find(document: Any, key: Sequence[str]) -> Any:
    for part in key:
        document = document.get(part) if isinstance(document, dict) else None
    return document


def leaves(document: Document, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields each value that is not a table, with its whole key."""
    for name, value in document.items():
        if isinstance(value, dict):
            yield from leaves(value, (*key, name))
        else:
            yield (*key, name), value


def merged(*layers: Document) -> Document:
    """Returns a copy in which a later layer's value wins, and tables of one name are merged."""
    result: Document = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict):
                below = result.get(name)
                result[name] = merged(below if isinstance(below, dict) else {}, value)
            else:
                result[name] = value
    return result


def table_settings(document: Document, key: Key, table: Document) -> dict[Key, Any]:
    """A table that is there already is edited value by value, so it keeps its comments and its other keys."""
    return dict(leaves(table, key)) if find(document, key) is not None else {key: table}


def edits(document: Document, wanted: dict[Key, Any]) -> list[Edit]:
    """Those that would change anything."""
    return [
        Edit(
            key,
            value,
            find(document, key),
            sum(find(document, key[:n]) is not None for n in range(1, len(key))),
        )
        for key, value in wanted.items()
        if find(document, key) != value
    ]


def reverse(document: Document, made: Sequence[Edit]) -> list[Edit]:
    """A value that somebody has changed since is theirs."""
    return [Edit(e.key, e.before, None, e.existing) for e in made if find(document, e.key) == e.value]


def rewrite(data: bytes, name: str, changes: Sequence[Edit]) -> bytes:
    """Returns a file that means just what was intended, and has each byte of a value or a comment."""
    if not changes:
        return data
    _apply(intended := parse(data, name), changes)
    for write in (_as_json,) if _is_json(name) else (_in_place, _laid_out_anew):
        with suppress(GpuyardError, ValueError, TypeError, KeyError, tomlkit.exceptions.TOMLKitError):
            if parse(result := _encode(write(_decode(data), changes, intended)), name) == intended:
                return result
    raise GpuyardError(f"{name} cannot be edited without a change to its other settings, so it is left")


def _as_json(text: str, _: Sequence[Edit], intended: Document) -> str:
    # An escaped surrogate and a byte that is not UTF-8 are read alike, so a file may have only one kind.
    has_bytes = re.search("[\udc80-\udcff]", text) is not None
    if has_bytes and re.search(r"(?i)\\udc[89a-f]", text):
        raise ValueError
    return json.dumps(intended, indent=4, ensure_ascii=not has_bytes) + "\n"


def _in_place(text: str, changes: Sequence[Edit], _: Document) -> str:
    _apply(styled := tomlkit.parse(text), changes)
    # tomlkit drops the comments of a table that it removes.
    result = tomlkit.dumps(styled)
    return _comments_lost(text, result) + result


def _laid_out_anew(text: str, _: Sequence[Edit], intended: Document) -> str:
    """tomlkit cannot edit every mix of dotted keys, inline tables and tables that are out of order."""
    return _comments_lost(text, "") + tomlkit.dumps(intended)


def _comments_lost(before: str, after: str) -> str:
    kept = set(_STRING_OR_COMMENT.findall(after))
    return "".join(f"{text}\n" for text in _STRING_OR_COMMENT.findall(before) if text and text not in kept)


def _apply(document: MutableMapping[str, Any], changes: Sequence[Edit]) -> None:
    for change in changes:
        tables = [document]
        for part in change.key[:-1]:
            if part not in tables[-1]:
                tables[-1][part] = {}
            if not isinstance(inner := tables[-1][part], MutableMapping):
                raise GpuyardError(f"{'.'.join(change.key)} cannot be set, as {part} is not a table")
            tables.append(inner)
        if change.value is not None:
            tables[-1][change.key[-1]] = change.value
            continue
        tables[-1].pop(change.key[-1], None)
        for depth in range(len(tables) - 1, change.existing, -1):
            if not tables[depth]:
                del tables[depth - 1][change.key[depth - 1]]
