"""Reads and writes the JSON files in the state folder, and checks the types of their fields.

Each file has a version. They are decoded with plain functions, since building models would slow the start.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Mapping
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_json
from gpuyard.kubeletplugin.storage.atomic import SPARE_SUFFIX, replace_durably, replace_file

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BYTES = 4 * 2**20
_RESERVED_BYTES = 32 * 2**10


class UnreadableFileError(GpuyardError):
    """The file is damaged, or has a version that this release cannot read."""


def read(path: Path, version: int) -> dict[str, Any] | None:
    """Return the document without its version, or None if there is no file."""
    try:
        with FileIO(path) as file:  # Every prepare reads the checkpoint, and a buffer would only cost time.
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise UnreadableFileError(f"it is larger than {MAX_BYTES // 2**20} MiB")
            data = file.readall()
    except FileNotFoundError:
        return None
    try:
        document = typed(load_json(data), dict)
    except ValueError as error:
        raise UnreadableFileError(f"it is not valid JSON ({error})") from None
    found = document.pop("version", None)
    if found != version:
        raise UnreadableFileError(
            f"its format is version {found!r:.20}, and this release reads version {version}"
        )
    return document


def load(path: Path, version: int, decode: Callable[[dict[str, Any]], T]) -> T | None:
    """Return the decoded file, or None if it is absent or unreadable. An unreadable file is set aside.

    `decode` may raise UnreadableFileError or ValueError.
    """
    try:
        document = read(path, version)
        return None if document is None else decode(document)
    except (UnreadableFileError, ValueError) as error:
        log.warning("%s cannot be used: %s; it is kept as %s", path, error, set_aside(path).name)
        return None


def write(path: Path, version: int, document: Mapping[str, object], *, reserve: bool = False) -> None:
    """With `reserve`, the file and its spare are padded, so that the next write needs no free disk space."""
    data = _encoded(version, document, _RESERVED_BYTES if reserve else 0)
    replace_durably(str(path), data)
    spare = Path(f"{path}{SPARE_SUFFIX}")
    if reserve and not (spare.exists() and spare.stat().st_size >= _RESERVED_BYTES):
        spare.write_bytes(data)


def write_volatile(path: Path, version: int, document: Mapping[str, object]) -> None:
    """Write with no sync, for a folder that is in memory."""
    replace_file(str(path), _encoded(version, document))


def set_aside(path: Path) -> Path:
    """Rename an unreadable file, so that it can be examined later, and return its new path."""
    return path.rename(path.with_name(f"{path.name}.unreadable-{time.time_ns()}"))


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise _wrong_value(value, f"a value of type {kind.__name__}")
    return value


def optional(value: object, kind: type[T]) -> T | None:
    return None if value is None else typed(value, kind)


def number(value: object) -> float:
    """Accept a count or a time, which is neither negative nor absurdly large."""
    if not (isinstance(value, int | float) and 0 <= value < 2**64):
        raise _wrong_value(value, "a number")
    return value


def name(value: object, is_valid: Callable[[str], bool]) -> str:
    """Accept a string that `is_valid` allows. Names go into paths, so a damaged one must not be used."""
    text = typed(value, str)
    if not is_valid(text):
        raise _wrong_value(text, "a name")
    return text


def optional_name(value: object, is_valid: Callable[[str], bool]) -> str | None:
    return None if value is None else name(value, is_valid)


def _wrong_value(value: object, expected: str) -> UnreadableFileError:
    return UnreadableFileError(f"it has {value!r:.40} where {expected} belongs")


def _encoded(version: int, document: Mapping[str, object], size: int = 0) -> bytes:
    return json.dumps({"version": version, **document}).encode().ljust(size - 1) + b"\n"
