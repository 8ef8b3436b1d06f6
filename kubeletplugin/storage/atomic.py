"""Atomic file writes and file locks, which are needed because the agent may be killed at any point."""

import asyncio
import ctypes
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuyard.api.errors import GpuyardError

TEMPORARY_SUFFIX = ".tmp"
SPARE_SUFFIX = ".spare"

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)


def replace_file(path: str, data: bytes, mode: int | None = None) -> None:
    """Replace the file atomically, with no sync. Hold a lock, since the temporary file's name is fixed."""
    temporary = path + TEMPORARY_SUFFIX
    with _opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
        _write(descriptor, data)
        if mode is not None:
            os.fchmod(descriptor, mode)
    os.replace(temporary, path)


def publish_file(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Replace a file that other programs read. It and its folders get their modes whatever our umask is."""
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)
    temporary = f"{path}{TEMPORARY_SUFFIX}"
    with _opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW) as descriptor:
        _write(descriptor, data)
        os.fchmod(descriptor, mode)
        os.fsync(descriptor)
    os.replace(temporary, path)


def remove_file(path: str) -> None:
    """Remove the file, and any temporary file that an interrupted `replace_file` has left."""
    for suffix in ("", TEMPORARY_SUFFIX):
        Path(path + suffix).unlink(missing_ok=True)


def replace_durably(path: str, data: bytes) -> None:
    """Replace the file atomically, and sync it to disk. Writers and readers must hold the same lock.

    The file is exchanged with a spare one. That usually allocates neither an inode nor a block, so it
    takes about half the time of writing a new file.
    """
    spare = path + SPARE_SUFFIX
    with _opened(spare, os.O_WRONLY | os.O_CREAT) as descriptor:
        _write(descriptor, data)
        os.ftruncate(descriptor, len(data))
        os.fsync(descriptor)
    if not _exchange(spare, path):
        os.replace(spare, path)  # There is no file yet, or this file system cannot exchange.
    with _opened(os.path.dirname(path), os.O_RDONLY) as folder:
        os.fsync(folder)


def try_lock(path: Path) -> int | None:
    """Return a descriptor that holds the lock until it is closed, or None if another process has the lock."""
    descriptor = _open(str(path), os.O_RDONLY | os.O_CREAT)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


async def wait_for_lock(path: Path) -> int:
    """Poll for the lock, because a blocking flock could not be cancelled."""
    while True:
        descriptor = try_lock(path)
        if descriptor is not None:
            return descriptor
        await asyncio.sleep(0.02)


@contextmanager
def locked(path: Path, seconds: float) -> Iterator[None]:
    """Hold the lock meanwhile. This blocks for up to `seconds` to get it."""
    deadline = time.monotonic() + seconds
    while (descriptor := try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise GpuyardError(
                f"another process has held {path} for over {seconds:g} s; look for a stuck agent"
            )
        time.sleep(0.002)
    try:
        yield
    finally:
        os.close(descriptor)


def _exchange(one: str, other: str) -> bool:
    if not _renameat2:
        return False
    return not _renameat2(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE)


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = _open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open(path: str, flags: int) -> int:
    try:
        return os.open(path, flags, 0o640)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, 0o640)
