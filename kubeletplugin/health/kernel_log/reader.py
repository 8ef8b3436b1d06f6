"""Follows /dev/kmsg on the event loop, a few records at a time."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuyard.domain.kernel_log.kmsg import MAX_RECORD_BYTES, KmsgRecord, parse_record
from gpuyard.kubeletplugin.storage.file_watch import FileWatch

log = logging.getLogger(__name__)

LINES_PER_TURN = 128
"""After about this many lines, whatever else waits for the event loop runs, such as a prepare."""

# Lines that follow each other are read together. The kernel's buffer outlasts this even in a flood.
_BATCH_SECONDS = 0.01
_SECONDS_BETWEEN_LOSS_WARNINGS = 600


class KmsgReader:
    """Reads from the oldest record that the kernel still has."""

    def __init__(
        self, path: Path, on_records: Callable[[Sequence[KmsgRecord]], None], on_end: Callable[[], None]
    ) -> None:
        """Raise OSError if the log cannot be opened. `on_end` is called once it can no longer be read."""
        self.is_behind = True
        """Whether more records may be waiting."""
        self.error: OSError | None = None
        self._descriptor: int | None = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        # The reader is woken and never polls, since a flood could overwrite its own first lines in between.
        try:
            self._file_watch = FileWatch(path) if path.is_file() else None
        except OSError:
            os.close(self._descriptor)
            raise
        self._readable = self._file_watch.descriptor if self._file_watch else self._descriptor
        self._on_records = on_records
        self._on_end = on_end
        self._unfinished = b""
        self._next_loss_warning = 0.0
        self._is_waiting = False
        self._loop = asyncio.get_running_loop()
        self._next_turn: asyncio.Handle = self._loop.call_soon(self.read)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def read(self) -> None:
        """Read one turn's records now, and arrange for the next turn."""
        descriptor = self._descriptor
        if descriptor is None:
            return
        self._stop_waiting()
        if self._file_watch:
            self._file_watch.clear()
        was_behind = self.is_behind
        try:
            lines = self._read_lines(descriptor)
            # A reboot replaces a log that is kept in a file.
            has_ended = not (lines or self.is_behind or os.fstat(descriptor).st_nlink)
        except OSError as error:
            self.error = error
            lines, has_ended = [], True
        if has_ended:
            self.close()
            self._on_end()
            return
        if self.is_behind:
            self._next_turn = self._loop.call_soon(self.read)
        elif lines:
            self._next_turn = self._loop.call_later(_BATCH_SECONDS, self.read)
        else:
            self._wait()
        if lines or was_behind:
            self._on_records([record for record in map(parse_record, lines) if record])

    def close(self) -> None:
        if self._descriptor is not None:
            self._stop_waiting()
            if self._file_watch:
                self._file_watch.close()
            os.close(self._descriptor)
            self._descriptor = None

    def _read_lines(self, descriptor: int) -> list[bytes]:
        """Each read gives one whole record of the device, or any part of a file."""
        lines: list[bytes] = []
        for _ in range(LINES_PER_TURN):
            try:
                data = os.read(descriptor, MAX_RECORD_BYTES)
            except BlockingIOError:
                data = b""
            except BrokenPipeError:  # The next read gives the oldest record that is left.
                self._warn_of_loss()
                continue
            self.is_behind = bool(data)
            *finished, unfinished = (self._unfinished + data).split(b"\n")
            self._unfinished = unfinished[:MAX_RECORD_BYTES]
            lines += finished
            if not data or len(lines) >= LINES_PER_TURN:
                break
        return lines

    def _wait(self) -> None:
        self._loop.add_reader(self._readable, self.read)
        self._is_waiting = True

    def _stop_waiting(self) -> None:
        self._next_turn.cancel()
        if self._is_waiting:
            self._is_waiting = False
            self._loop.remove_reader(self._readable)

    def _warn_of_loss(self) -> None:
        if time.monotonic() >= self._next_loss_warning:
            self._next_loss_warning = time.monotonic() + _SECONDS_BETWEEN_LOSS_WARNINGS
            log.warning("the kernel overwrote some records of its log before they were read")
