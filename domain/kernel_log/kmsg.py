"""Parses the records of /dev/kmsg, which have the form `priority,sequence,microseconds,flags;text`."""

import re
from typing import NamedTuple

MAX_RECORD_BYTES = 8192
"""The kernel gives no longer record, and refuses a read that has less room than the record needs."""

_HEADER = re.compile(rb"([0-9]{1,4}),([0-9]{1,20}),([0-9]{1,20}),[^;]{0,100};")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_PRIORITIES_PER_FACILITY = 8


class KmsgRecord(NamedTuple):
    sequence: int
    seconds: float
    """The time since the boot."""
    text: str
    """It may have several lines. Only the first begins where the kernel chose, so it is never split."""
    from_kernel: bool
    """A privileged program can write to /dev/kmsg too, but never with the kernel's facility."""


def parse_record(line: bytes) -> KmsgRecord | None:
    """Return None for anything else, such as the lines ` DEVICE=...` that follow a record."""
    header = _HEADER.match(line)
    if not header:
        return None
    text = unescape(line[header.end() : MAX_RECORD_BYTES])
    return KmsgRecord(int(header[2]), int(header[3]) / 1e6, text, is_kernel_priority(int(header[1])))


def is_kernel_priority(priority: int) -> bool:
    return priority < _PRIORITIES_PER_FACILITY


def unescape(text: bytes) -> str:
    r"""The kernel writes each unprintable byte, and the backslash, as `\xNN`."""
    if b"\\x" in text:
        text = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), text)
    return text.decode(errors="replace")
