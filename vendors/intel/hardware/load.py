"""Measures a GPU's load: the share of the time between two readings for which its busiest GT was not idle.

A GT is Intel's name for a group of engines that powers down as one. A GPU has one for each tile, and newer
GPUs have another for their media engines.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuyard.domain.pci import PciDevice
from gpuyard.vendors.hardware import pci
from gpuyard.vendors.hardware.host import Host, read_int
from gpuyard.vendors.intel.hardware import drm, pmu
from gpuyard.vendors.intel.hardware.runtime_pm import RuntimePm

# The counters move in steps, so a shorter interval would give a noisy figure.
_MIN_SECONDS = 0.5
_NEVER_IDLE = 0.98
# A counter that restarts looks to the driver like one that wrapped, and so leaps far ahead of the clock.
_MAX_IDLE_SHARE = 2


@dataclass(frozen=True)
class _Reading:
    time: float
    pm: RuntimePm
    idle_ms: Mapping[int, int]
    """Each GT's time in its idle state (C6), by the GT's number."""


class Load:
    def __init__(self, host: Host, device: PciDevice, nodes: Sequence[Path]) -> None:
        self._host = host
        self._address = device.address
        self._folder = pci.folder(host, device.address)
        self._nodes = nodes
        self._counters: dict[int, Path] = {}
        self._last: _Reading | None = None
        self._load: float | None = None

    def find_counters(self) -> bool:
        """Look for the GPU's idle counters, and return whether it has any. A virtual function has none."""
        xe = self._folder.glob("tile*/gt*/gtidle/idle_residency_ms")
        i915 = list(self._folder.glob("drm/card*/gt/gt*/rc6_residency_ms"))
        # Before Linux 5.19, i915 had only one counter, in the GPU's own folder.
        old_i915 = () if i915 else self._folder.glob("drm/card*/power/rc6_residency_ms")
        files = [(file.parent.parent.name, file) for file in xe]
        files += [(file.parent.name, file) for file in i915] + [("gt0", file) for file in old_i915]
        self._counters = {
            int(name[2:]): file
            for name, file in files
            if name[2:].isdecimal() and read_int(file.with_name("rc6_enable")) != 0
        }
        return bool(self._counters)

    def measure(self, pm: RuntimePm) -> float | None:
        """Return the load from 0 to 1.

        Return None on the first call, and whenever the counters are unusable.
        """
        now = time.monotonic()
        before = self._last
        if before and now - before.time < _MIN_SECONDS:
            return self._load
        # Reading a counter would wake a suspended GPU. A counter that is still at 0 does not work.
        counters = {} if pm.suspended else self._counters
        idle_ms = {gt: count for gt, file in counters.items() if (count := read_int(file))}
        after = _Reading(now, pm, idle_ms)
        self._last = after
        load = self._between(before, after) if before else None
        self._load = None if load is None else round(min(max(load, 0.0), 1.0), 3)
        return self._load

    def _between(self, before: _Reading, after: _Reading) -> float | None:
        span_ms = (after.time - before.time) * 1000
        if before.pm.suspended or after.pm.suspended or before.pm.suspended_ms != after.pm.suspended_ms:
            return _around_a_suspend(before.pm, after.pm, span_ms)
        if not after.idle_ms or before.idle_ms.keys() != after.idle_ms.keys():
            return None
        idle = {gt: (count - before.idle_ms[gt]) / span_ms for gt, count in after.idle_ms.items()}
        if not all(0 <= share <= _MAX_IDLE_SHARE for share in idle.values()):
            return None
        loads = {gt: 1 - share for gt, share in idle.items()}
        # XPU Manager and other readers of xe's PMU keep a GT from idling, even when it has no work.
        awake = {gt for gt, load in loads.items() if load >= _NEVER_IDLE}
        if awake and (sampled := self._sample_engines(awake)) is not None:
            return max([sampled, *(load for gt, load in loads.items() if gt not in awake)])
        return max(loads.values())

    def _sample_engines(self, gts: Collection[int]) -> float | None:
        folder = pmu.find(self._host, self._address)
        # The PMU counts each virtual function's work apart from the GPU's.
        if not folder or (self._folder / "virtfn0").exists():
            return None
        try:
            engines = drm.ask_any(self._nodes, drm.xe_engines)
            return pmu.busiest(folder, [engine for engine in engines if engine.gt in gts])
        except OSError:
            return None


def _around_a_suspend(before: RuntimePm, after: RuntimePm, span_ms: float) -> float | None:
    """Estimate the load from the time awake, as idle counters may run, stop or restart in a suspend."""
    if before.active_ms is None or after.active_ms is None:
        return 0.0 if after.suspended else None
    return (after.active_ms - before.active_ms - (after.autosuspend_ms or 0)) / span_ms
