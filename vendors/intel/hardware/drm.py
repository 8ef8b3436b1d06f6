"""Queries i915 or xe, by ioctl, for what mainline kernels have no sysfs file for.

Each query wakes the GPU, and may block.
"""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_XE_DEVICE_QUERY = 0xC0286440
_XE_ENGINES = 0
_XE_MEM_REGIONS = 1
_I915_QUERY = 0xC0106479
_I915_MEMORY_REGIONS = 4

# A region has its class, its size, and then the bytes in use (xe) or the bytes unallocated (i915).
_REGION = struct.Struct("=H6xQQ64x")
_ENGINE = struct.Struct("=HHH26x")
_DEVICE_MEMORY = 1
_MAX_REPLY_BYTES = 65536


@dataclass(frozen=True)
class DeviceMemory:
    """The GPU's own memory, in bytes."""

    total: int
    """The size, which is 0 on an integrated GPU."""
    used: int | None
    """The bytes in use, or None where the kernel hides that figure."""


class Engine(NamedTuple):
    engine_class: int
    engine_instance: int
    gt: int


def ask_any(nodes: Sequence[Path], ask: Callable[[Path], T]) -> T:
    """Return the first answer from a GPU's nodes, or raise the last OSError."""
    failure = OSError("the GPU has no DRM node")
    # The render node comes first, because opening the card node can make us the display's master.
    for node in sorted(nodes, key=lambda node: node.name.startswith("card")):
        try:
            return ask(node)
        except OSError as error:
            if error.errno == errno.ECANCELED:  # A wedged GPU refuses all of its nodes.
                raise
            failure = error
    raise failure


def device_memory(node: Path, driver: str) -> DeviceMemory:
    """Query the size and use of the GPU's own memory, or raise OSError."""
    query = _XE_MEM_REGIONS if driver == "xe" else _I915_MEMORY_REGIONS
    regions = [region for region in _query(node, driver, query, _REGION) if region[0] == _DEVICE_MEMORY]
    total = sum(size for _, size, _ in regions)
    figure = sum(used_or_free for _, _, used_or_free in regions)
    used = figure if driver == "xe" else total - figure
    # Without CAP_PERFMON, both drivers say that nothing is in use. That is never true, as they keep their
    # own page tables and firmware there.
    return DeviceMemory(total, used if 0 < used <= total else None)


def xe_engines(node: Path) -> list[Engine]:
    """List the engines of a GPU on xe, or raise OSError."""
    return [Engine(*fields) for fields in _query(node, "xe", _XE_ENGINES, _ENGINE)]


def _query(node: Path, driver: str, query: int, entry: struct.Struct) -> list[tuple[int, ...]]:
    """Return the entries of the driver's reply, which follow a header that starts with their count."""
    call, header_bytes = (_call_xe, 8) if driver == "xe" else (_call_i915, 16)
    descriptor = os.open(node, os.O_RDWR | os.O_CLOEXEC)
    try:
        size = call(descriptor, query, 0, 0)
        if not header_bytes <= size <= _MAX_REPLY_BYTES:
            raise OSError(f"{driver} refused the query ({size})")
        reply = ctypes.create_string_buffer(size)
        if call(descriptor, query, size, ctypes.addressof(reply)) != size:
            raise OSError(f"{driver} did not answer the query")
    finally:
        os.close(descriptor)
    count = min(struct.unpack_from("=I", reply.raw)[0], (size - header_bytes) // entry.size)
    return list(entry.iter_unpack(reply.raw[header_bytes : header_bytes + count * entry.size]))


def _call_xe(descriptor: int, query: int, size: int, reply_address: int) -> int:
    argument = bytearray(struct.pack("=8xIIQ16x", query, size, reply_address))
    fcntl.ioctl(descriptor, _XE_DEVICE_QUERY, argument)
    return int(struct.unpack_from("=I", argument, 12)[0])


def _call_i915(descriptor: int, query: int, size: int, reply_address: int) -> int:
    item = ctypes.create_string_buffer(struct.pack("=Qi4xQ", query, size, reply_address), 24)
    fcntl.ioctl(descriptor, _I915_QUERY, struct.pack("=I4xQ", 1, ctypes.addressof(item)))
    return int(struct.unpack_from("=i", item.raw, 8)[0])
