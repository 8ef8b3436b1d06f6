"""Finds the kernel's records in text that was saved from dmesg, journalctl, a syslog or /dev/kmsg."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuyard.domain.kernel_log import kmsg
from gpuyard.domain.kernel_log.events import MAX_PROCESS_NAME
from gpuyard.domain.kernel_log.pcie import DEVICE_LINE

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
# Pasting indents a line, and mail and Markdown quote it.
_MARGIN = " \t>\ufeff"
_CLOCK = r"[0-9]{2}:[0-9]{2}:[0-9]{2}"
_FRACTION = r"(?:\.[0-9]{1,9})?"
_ZONE = r"(?:Z|[+-][0-9]{2}:?[0-9]{2})?"
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_UPTIME = r"[0-9]{1,10}\.[0-9]{1,9}"
_CALLER = r"(?:\s?\[\s*[TC][0-9]{1,10}\])?"

# dmesg -r begins a line with its priority, and dmesg -x with its facility and level.
_FACILITY = re.compile(
    r"<(?P<priority>[0-9]{1,4})>"
    r"|(?P<facility>[a-z0-9]{3,8}) *: ?(?:emerg|alert|crit|err|warn|notice|info|debug) *: "
)
_DMESG_TIME = re.compile(
    rf"\[\s*(?P<time>\+?\s*{_UPTIME}|[^\[\]]{{3,30}}? {_CLOCK} [0-9]{{4}}"
    rf"|\w{{3,5}}\s?[0-9]{{1,2}} [0-9:]{{5}})"
    rf"(?: <\s*{_UPTIME}>)?\]{_CALLER}(?:\s|$)"
    rf"|(?P<iso>{_DATE}T{_CLOCK},[0-9]{{6}}{_ZONE})(?:\s|$)"
)
_JOURNAL_TIME = re.compile(
    rf"(?P<time>\S{{3,5}} +[0-9]{{1,2}} {_CLOCK}{_FRACTION}|{_DATE}[T ]{_CLOCK}{_FRACTION}{_ZONE}"
    rf"|\w{{3}} {_DATE} {_CLOCK} \S{{1,6}}|[0-9]{{10}}\.[0-9]{{6}})\s+"
)
_KERNEL_TAG = re.compile(r"(?:[\w.-]{1,253}\s+)?kernel:(?:\s|$)")
# dmesg and journalctl indent a record's further lines by the width of the first one's time.
_CONTINUATION_INDENT = 12
_UNFINISHED_NAME = re.compile(rf"(?:name=| in ).{{0,{MAX_PROCESS_NAME - 1}}}\Z", re.DOTALL)


class PastedRecord(NamedTuple):
    time: str | None
    """The time as the log spells it."""
    text: str
    from_kernel: bool

    @property
    def seconds(self) -> float:
        """A number by which records can be told to be close in time. It is 0 if the log has no times."""
        if clock := re.search(_CLOCK, self.time or ""):
            hours, minutes, seconds = map(int, clock[0].split(":"))
            return hours * 3600 + minutes * 60 + seconds
        return float(self.time) if self.time and re.fullmatch(_UPTIME, self.time) else 0


def pasted_records(data: bytes, prefixes: tuple[str, ...]) -> Iterator[PastedRecord]:
    """Yield every record. A bare line is the kernel's if it names a device or has one of `prefixes`."""
    # This tells UTF-8 from UTF-16 and UTF-32 for any text that begins in ASCII.
    text = _COLOUR.sub("", data.decode(json.detect_encoding(data), errors="replace"))
    text = text.replace("\xa0", " ")  # Text that is copied from a web page has such spaces.
    record: PastedRecord | None = None
    record_indent = 0
    for raw in text.split("\n" if "\n" in text.strip() else "\r"):
        line = raw[: kmsg.MAX_RECORD_BYTES].lstrip(_MARGIN).rstrip("\r\n")
        indent = len(raw) - len(raw.lstrip(_MARGIN))
        parsed = _parse_line(line, prefixes)
        if record and len(record.text) < kmsg.MAX_RECORD_BYTES:
            is_indented = record.time and line and indent >= record_indent + _CONTINUATION_INDENT
            rest = line if is_indented else _rest_of_name(record, line, parsed)
            if rest is not None:
                record = record._replace(text=f"{record.text}\n{rest}")
                continue
        if line:
            if record:
                yield record._replace(text=record.text.rstrip())
            record, record_indent = parsed, indent
    if record:
        yield record._replace(text=record.text.rstrip())


def _rest_of_name(record: PastedRecord, line: str, parsed: PastedRecord) -> str | None:
    """Return the text that continues a process's name which had a newline in it, if this line is that."""
    if not _UNFINISHED_NAME.search(record.text, max(len(record.text) - 2 * MAX_PROCESS_NAME, 0)):
        return None
    for rest in (line, parsed.text) if parsed.time == record.time else (line,):
        if line and (len(rest) < MAX_PROCESS_NAME or ", " in rest[: MAX_PROCESS_NAME + 1]):
            return rest
    return None


def _parse_line(line: str, prefixes: tuple[str, ...]) -> PastedRecord:
    if line[:1].isdigit() and (record := kmsg.parse_record(line.encode(errors="replace"))):
        return PastedRecord(f"{record.seconds:.6f}", record.text, record.from_kernel)
    from_kernel = None
    if facility := _FACILITY.match(line):
        priority = facility["priority"]
        from_kernel = kmsg.is_kernel_priority(int(priority)) if priority else facility["facility"] == "kern"
        line = line[facility.end() :]
    time = None
    stamp = _DMESG_TIME.match(line) or _JOURNAL_TIME.match(line)
    if stamp:
        time, line = stamp["time"] or stamp["iso"], line[stamp.end() :]
    if tag := _KERNEL_TAG.match(line):
        line = line[tag.end() :].replace("#012", "\n")  # That is how rsyslog writes a newline.
        if uptime := _DMESG_TIME.match(line):
            time, line = time or uptime["time"], line[uptime.end() :]
    elif stamp and stamp.re is _JOURNAL_TIME:
        from_kernel = False
    if from_kernel is None:
        from_kernel = bool(stamp or tag or line.startswith(prefixes) or DEVICE_LINE.match(line))
    return PastedRecord(
        time, kmsg.unescape(line.encode(errors="replace")) if "\\x" in line else line, from_kernel
    )
