"""Lets the event loop wait for a regular file to change, which epoll alone cannot do."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

_IN_MODIFY = 0x2
# Removing or replacing a file changes its count of links, which is one of its attributes.
_IN_ATTRIB = 0x4


class FileWatch:
    """An inotify descriptor, which is readable from a change of the file until `clear` is called."""

    def __init__(self, path: Path) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if (
            self.descriptor < 0
            or libc.inotify_add_watch(self.descriptor, bytes(path), _IN_MODIFY | _IN_ATTRIB) < 0
        ):
            number = ctypes.get_errno()
            if self.descriptor >= 0:
                self.close()
            raise OSError(number, os.strerror(number))

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.descriptor, 4096)

    def close(self) -> None:
        os.close(self.descriptor)
