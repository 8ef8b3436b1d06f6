"""Measures the memory, CPU time and file descriptors of a process, alone or with its children."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from e2e.sandbox.processes import children


def rss_mib(pid: int) -> float:
    """Return the resident memory of the process and its descendants."""
    pages = sum(int(Path(f"/proc/{member}/statm").read_text().split()[1]) for member in process_tree(pid))
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def anonymous_mib(pid: int) -> float:
    """Return the process's own memory, without mapped files, which the kernel drops and reads at will."""
    return _status_mib(pid, "RssAnon")


def peak_mib(pid: int) -> float:
    """Return the most resident memory that the process itself has had."""
    return _status_mib(pid, "VmHWM")


def _status_mib(pid: int, field: str) -> float:
    amount = re.search(rf"^{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    if not amount:  # A process that its parent has yet to reap has no memory fields.
        raise ProcessLookupError(f"the process {pid} has ended")
    return int(amount[1]) / 1024


def descriptors(pid: int) -> int:
    return sum(1 for _ in Path(f"/proc/{pid}/fd").iterdir())


def cpu_ms(pid: int) -> float:
    """Return the CPU time of the process and its descendants, including threads that have ended."""
    total = 0.0
    for member in process_tree(pid):
        with suppress(OSError):
            clock = ~member << 3 | 2  # Linux encodes the ID of a process's CPU clock in this way.
            total += time.clock_gettime(clock) * 1e3
    return total


def process_tree(pid: int) -> list[int]:
    return [pid, *(member for child in children(pid) for member in process_tree(child))]
