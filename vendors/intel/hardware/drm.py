"""Asks i915 or xe how much memory a card has. Mainline kernels have no sysfs file for it."""

import ctypes
import fcntl
import os
import struct
from pathlib import Path

_XE_DEVICE_QUERY = 0xC0286440
_XE_MEM_REGIONS = 1
_I915_QUERY = 0xC0106479
_I915_MEMORY_REGIONS = 4

# In both drivers: the class, 6 bytes, the size, and fields that we do not read.
_REGION = struct.Struct("=H6xQ72x")
_DEVICE_MEMORY = 1
_MAX_REPLY_BYTES = 65536


def device_memory(node: Path, driver: str) -> int:
    """Bytes of the card's own memory: 0 on an integrated GPU. Raises OSError, and may block."""
    query, header_bytes = (_query_xe, 8) if driver == "xe" else (_query_i915, 16)
    descriptor = os.open(node, os.O_RDWR | os.O_CLOEXEC)
    try:
        size = query(descriptor, 0, 0)
        if not header_bytes <= size <= _MAX_REPLY_BYTES:
            raise OSError(f"{driver} refused the memory query ({size})")
        reply = ctypes.create_string_buffer(size)
        if query(descriptor, size, ctypes.addressof(reply)) != size:
            raise OSError(f"{driver} did not answer the memory query")
    finally:
        os.close(descriptor)
    count = min(struct.unpack_from("=I", reply.raw)[0], (size - header_bytes) // _REGION.size)
    regions = _REGION.iter_unpack(reply.raw[header_bytes : header_bytes + count * _REGION.size])
    return sum(total for kind, total in regions if kind == _DEVICE_MEMORY)


def _query_xe(descriptor: int, size: int, reply_address: int) -> int:
    argument = bytearray(struct.pack("=8xIIQ16x", _XE_MEM_REGIONS, size, reply_address))
    fcntl.ioctl(descriptor, _XE_DEVICE_QUERY, argument)
    return int(struct.unpack_from("=I", argument, 12)[0])


def _query_i915(descriptor: int, size: int, reply_address: int) -> int:
    item = ctypes.create_string_buffer(struct.pack("=Qi4xQ", _I915_MEMORY_REGIONS, size, reply_address), 24)
    fcntl.ioctl(descriptor, _I915_QUERY, struct.pack("=I4xQ", 1, ctypes.addressof(item)))
    return int(struct.unpack_from("=i", item.raw, 8)[0])
