"""Edits of TOML and JSON settings that leave the rest as it is, and can be undone."""

import json
import re
import tomllib
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from gpuyard.api.documents import MAX_DEPTH, is_too_deep
from gpuyard.api.errors import GpuyardError
from gpuyard.api.text import decode

MAX_BYTES = 2**20
# tomllib's time and memory grow with the square of a dotted key's parts.
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?m)(?:^|[\[{{,])(?:{_PART}\.){{{MAX_DEPTH}}}")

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
        if _LONG_KEY.search(text := decode(data)):
            raise RecursionError
        document = json.loads(text.strip() or "{}") if name.lower().endswith(".json") else tomllib.loads(text)
        if isinstance(document, dict) and not is_too_deep(document):
            return document
    except ValueError as error:
        raise GpuyardError(f"{name} cannot be read: {error}") from None
    except RecursionError:
        pass
    raise GpuyardError(f"{name} must be a table of settings, {MAX_DEPTH} levels deep at most")


def read(path: Path) -> Document:
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1), path.name)


def find(document: Any, key: Sequence[str]) -> Any:
    for part in key:
        document = document.get(part) if isinstance(document, dict) else None
    return document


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
    """TOML keeps its comments and order, unless the result would not mean just what was intended."""
    if not changes:
        return data
    _apply(intended := parse(data, name), changes)
    if name.lower().endswith(".json"):
        return json.dumps(intended, indent=4).encode() + b"\n"
    with suppress(GpuyardError, ValueError, TypeError, KeyError, tomlkit.exceptions.TOMLKitError):
        _apply(styled := tomlkit.parse(decode(data)), changes)
        if parse(result := tomlkit.dumps(styled).encode(), name) == intended:
            return result
    return tomlkit.dumps(intended).encode()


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
