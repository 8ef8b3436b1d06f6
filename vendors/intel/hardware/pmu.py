"""Samples the activity of xe's engines through its performance monitoring unit.

While an engine's event is open, the driver keeps the GPU awake and its GT out of the idle state. So events
are opened only on a GT that is awake anyway, and only for a moment.
"""

import ctypes
import os
import platform
import re
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from gpuyard.vendors.hardware.host import Host, read_text
from gpuyard.vendors.intel.hardware.drm import Engine

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
_CLOSE_ON_EXEC = 8
# This is the first version of perf_event_attr: the type, the size, the config, and fields that stay 0.
_ATTRIBUTES = struct.Struct("=IIQ48x")
_COUNT = struct.Struct("=Q")
_EVENTS = ("engine-active-ticks", "engine-total-ticks")
_SAMPLE_SECONDS = 0.1


def find(host: Host, address: str) -> Path | None:
    """Return the folder of the GPU's PMU, if it counts the engines' activity."""
    folder = host.path(f"/sys/bus/event_source/devices/xe_{address.replace(':', '_')}")
    return folder if (folder / "events" / _EVENTS[0]).exists() else None


def busiest(pmu: Path, engines: Sequence[Engine]) -> float:
    """Sample the engines briefly, and return the share of time for which the busiest ran. Raise OSError."""
    unit = _number(pmu / "type", "([0-9]{1,9})")
    cpu = _number(pmu / "cpumask", "([0-9]{1,9})")
    events = [_number(pmu / "events" / name, "event=0x([0-9a-f]{1,3})", 16) for name in _EVENTS]
    shifts = {
        field: _number(pmu / "format" / field, "config:([0-9]{1,2})") for field in ("event", *Engine._fields)
    }
    with ExitStack() as stack:
        descriptors = []
        for engine in engines:
            for event in events:
                descriptors.append(_open(unit, cpu, _config(shifts, engine, event)))
                stack.callback(os.close, descriptors[-1])
        before = [_read(descriptor) for descriptor in descriptors]
        time.sleep(_SAMPLE_SECONDS)
        ticks = [_read(descriptor) - count for descriptor, count in zip(descriptors, before, strict=True)]
    shares = [active / total for active, total in zip(ticks[::2], ticks[1::2], strict=True) if total > 0]
    if not shares:
        raise OSError(f"{pmu.name} counted no ticks")
    return max(shares)


def _number(file: Path, pattern: str, base: int = 10) -> int:
    if not (match := re.match(pattern, read_text(file) or "")):
        raise OSError(f"{file} is missing or has an unknown format")
    return int(match[1], base)


def _config(shifts: Mapping[str, int], engine: Engine, event: int) -> int:
    config = sum(value << shifts[field] for field, value in {"event": event, **engine._asdict()}.items())
    if config.bit_length() > 64:
        raise OSError(f"the PMU's format has no room for {engine}")
    return config


def _open(unit: int, cpu: int, config: int) -> int:
    if not (number := _PERF_EVENT_OPEN.get(platform.machine())):
        raise OSError(f"the number of perf_event_open on {platform.machine()} is not known")
    attributes = ctypes.create_string_buffer(_ATTRIBUTES.pack(unit, _ATTRIBUTES.size, config))
    every_process = -1
    no_group = -1
    arguments = map(ctypes.c_long, (every_process, cpu, no_group, _CLOSE_ON_EXEC))
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), attributes, *arguments)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "perf_event_open failed")
    return descriptor


def _read(descriptor: int) -> int:
    count = os.read(descriptor, _COUNT.size)
    if len(count) != _COUNT.size:
        raise OSError("a perf event gave no count")
    return int(_COUNT.unpack(count)[0])
