"""Atomic writes and file locks: the agent may be killed between any two lines."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuyard.api.errors import GpuyardError

TEMPORARY_SUFFIX = ".tmp"


def replace_file(path: Path, data: bytes, *, durable: bool) -> None:
    """Call with a lock held: the temporary name is fixed, so that a crash leaves one at most."""
    temporary = path.with_name(path.name + TEMPORARY_SUFFIX)
    descriptor = _create(temporary, os.O_WRONLY | os.O_TRUNC, 0o600 if durable else 0o644)
    try:
        with open(descriptor, "wb") as file:  # noqa: PTH123
            file.write(data)
            file.flush()
            if durable:
                os.fsync(descriptor)
        temporary.replace(path)
    except OSError:
        with suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until it is closed or this process dies."""
    descriptor = _create(path, os.O_RDONLY, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextmanager
def locked(path: Path, seconds: float) -> Iterator[None]:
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


def _create(path: Path, flags: int, mode: int) -> int:
    try:
        return os.open(path, flags | os.O_CREAT, mode)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, flags | os.O_CREAT, mode)
