"""The envelope of the JSON files in the state folder: a version, and room for later releases' fields."""

import json
import os
import time
from collections.abc import Mapping
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_json
from gpuyard.kubeletplugin.storage.atomic import SPARE_SUFFIX, replace_durably, replace_file

T = TypeVar("T")

MAX_BYTES = 4 * 2**20
_RESERVED_BYTES = 32 * 2**10


class UnreadableFileError(GpuyardError):
    pass


def read(path: Path, version: int) -> dict[str, Any] | None:
    """The document without its version; None if there is no file."""
    try:
        with FileIO(path) as file:  # Unbuffered, as every prepare comes here.
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise UnreadableFileError(f"it is larger than {MAX_BYTES // 2**20} MiB")
            data = file.readall()
    except FileNotFoundError:
        return None
    try:
        document = typed(load_json(data), dict)
    except ValueError as error:
        raise UnreadableFileError(f"it is not valid JSON ({error})") from None
    if (found := document.pop("version", None)) != version:
        raise UnreadableFileError(
            f"its format is version {found!r:.20}, and this release reads version {version}"
        )
    return document


def write(path: Path, version: int, document: Mapping[str, object], *, reserve: bool = False) -> None:
    """With `reserve`, the file and its spare are padded, so that the next write needs no free disk space."""
    data = _encoded(version, document, _RESERVED_BYTES if reserve else 0)
    replace_durably(str(path), data)
    spare = Path(f"{path}{SPARE_SUFFIX}")
    if reserve and not (spare.exists() and spare.stat().st_size >= _RESERVED_BYTES):
        spare.write_bytes(data)


def write_volatile(path: Path, version: int, document: Mapping[str, object]) -> None:
    """For a folder that is in memory."""
    replace_file(str(path), _encoded(version, document))


def _encoded(version: int, document: Mapping[str, object], size: int = 0) -> bytes:
    return json.dumps({"version": version, **document}).encode().ljust(size - 1) + b"\n"


def set_aside(path: Path) -> Path:
    return path.rename(path.with_name(f"{path.name}.unreadable-{time.time_ns()}"))


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise UnreadableFileError(f"it has {value!r:.40} where a value of type {kind.__name__} belongs")
    return value


def optional(value: object, kind: type[T]) -> T | None:
    return None if value is None else typed(value, kind)
