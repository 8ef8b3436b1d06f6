"""The kernel's log of a simulated host: `dev/kmsg`, a regular file in the record format of /dev/kmsg."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuyard.simulator.machine import LogMessage, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.tree import File

PATH = "dev/kmsg"
ERROR, WARNING, NOTICE, INFO = 3, 4, 5, 6
USER_FACILITY = 1
MAX_TEXT_BYTES = 1024
"""The kernel cuts a longer message off."""

# Escaping makes a text up to four times as long, so this always holds the last record.
_TAIL_BYTES = 8 * MAX_TEXT_BYTES
_ESCAPES = {byte: f"\\x{byte:02x}" for byte in range(256) if not 32 <= byte < 127 or byte == ord("\\")}


@dataclass(frozen=True)
class _Position:
    sequence: int
    microseconds: int


def uptime_ns() -> int:
    """Return the host's uptime without the time suspended, as the kernel's log counts it.

    A simulated host shares the real kernel's clock, which a simulated reboot cannot set back.
    """
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


def of_device(driver: str | None, address: str, text: str, priority: int = ERROR) -> LogMessage:
    """Return a message as the kernel's dev_printk() writes it."""
    return LogMessage(f"{driver or 'pci'} {address}: {text}", priority, address)


def card_found(card: SimulatedDevice) -> LogMessage:
    ids = f"[{card.vendor_id:04x}:{card.device_id or 0:04x}]"
    return of_device(None, card.address, f"{ids} type 00 class 0x{card.class_code:04x}00 PCIe Endpoint", INFO)


def of_boot(machine: SimulatedMachine) -> File:
    """Return the log as it is just after a boot."""
    messages = [LogMessage("Linux version 6.12.0-simulated", NOTICE), *map(card_found, machine.cards)]
    if any(card.driver == "nvidia" for card in machine.cards):
        messages.append(LogMessage(f"NVRM: loading NVIDIA UNIX Kernel Module  {machine.driver_version}"))
    return File("".join(_record(m, _Position(n, 1000 * n)) for n, m in enumerate(messages)).encode())


def append(root: Path, messages: Sequence[LogMessage]) -> None:
    """Append records with one write, so that a reader sees whole lines. The caller holds the host's lock."""
    if not messages:
        return
    (root / PATH).parent.mkdir(exist_ok=True)
    with (root / PATH).open("a+b", buffering=0) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        last = next(_positions_from_the_end(file.read()), _Position(-1, 0))
        now = uptime_ns() // 1000
        records = (
            _record(message, _Position(sequence, max(last.microseconds, now - message.age * 10**6)))
            for sequence, message in enumerate(messages, last.sequence + 1)
        )
        file.write("".join(records).encode())


def _positions_from_the_end(tail: bytes) -> Iterator[_Position]:
    for line in reversed(tail.splitlines()):
        numbers = line.split(b",", 3)[:3]
        if len(numbers) == 3 and all(number.isdigit() for number in numbers):
            yield _Position(int(numbers[1]), int(numbers[2]))


def _record(message: LogMessage, position: _Position) -> str:
    raw = message.text.encode(errors="surrogateescape")[:MAX_TEXT_BYTES]
    text = raw.decode("latin-1").translate(_ESCAPES)
    device = f" SUBSYSTEM=pci\n DEVICE=+pci:{message.device}\n" if message.device else ""
    return f"{message.priority},{position.sequence},{position.microseconds},-;{text}\n{device}"
