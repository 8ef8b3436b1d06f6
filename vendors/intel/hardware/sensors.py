"""Reads the sensors that i915 and xe provide for a GPU. Every file is optional, and any read may block."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from gpuyard.domain.pci import PciDevice
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.vendors.hardware import pci
from gpuyard.vendors.hardware.host import Host, read_int
from gpuyard.vendors.intel.hardware import drm
from gpuyard.vendors.intel.hardware.hwmon import Hwmon
from gpuyard.vendors.intel.hardware.load import Load
from gpuyard.vendors.intel.hardware.runtime_pm import RuntimePm

_CLOCKS = {Measure.CORE_CLOCK: "act", Measure.CORE_CLOCK_REQUESTED: "cur", Measure.CORE_CLOCK_LIMIT: "max"}
_REASONS = {
    Measure.POWER_THROTTLED: ("pl1", "pl2", "pl4", "vr_tdc"),
    Measure.HEAT_THROTTLED: ("thermal", "ratl", "vr_thermalert"),
    Measure.OTHERWISE_THROTTLED: ("prochot",),
}
# An energy counter moves in steps, so a shorter interval would give a noisy figure for power.
_POWER_SECONDS = 0.5
_MAX_SEARCH_INTERVAL_SECONDS = 60
_IDLE_LOAD = 0.01
_SUSPEND_SECONDS = 1
_MAX_AUTOSUSPEND_MS = 30_000

_Source = tuple[Measure, Sequence[Path], float]
"""A measure, its files and a factor. The measure's value is the files' highest value times the factor."""


class Sensors:
    """Reads one GPU's sensors for as long as its driver stays bound. A rebind may renumber the files."""

    def __init__(self, host: Host, device: PciDevice) -> None:
        self._folder = pci.folder(host, device.address)
        self._driver = device.driver or ""
        self._nodes = [host.path(node) for node in pci.drm_paths(host, device.address)]
        self._load = Load(host, device, self._nodes)
        self._hwmon = Hwmon()
        self._sources: list[_Source] = []
        self._created = self._next_search = time.monotonic()
        self._has_memory = True
        self._energy: tuple[float, Path, float] | None = None
        self._power: float | None = None
        self._last = Sample(0, {})
        self.power_limit: float | None = None
        """The power limit that was last read, in watts. Unlike a sample, it is kept during a suspend."""

    def read(self) -> Sample:
        began = time.monotonic()
        pm = RuntimePm.of(self._folder)
        values: dict[Measure, float | None]
        if pm.suspended:  # Any other reading would wake the GPU.
            self._energy = self._power = None
            values = {Measure.ASLEEP: 1, Measure.BUSY: self._load.measure(pm)}
        elif self._may_be_about_to_suspend(began, pm):
            return Sample(began, self._last.values)
        else:
            self._search(began)
            values = {Measure.BUSY: self._load.measure(pm)}
            values |= self._from_files() | self._energy_and_power() | self._memory()
            values[Measure.CORE_TEMPERATURE_LIMIT] = Hwmon.critical(self._hwmon.core_temperatures)
            values[Measure.MEMORY_TEMPERATURE_LIMIT] = Hwmon.critical(self._hwmon.memory_temperatures)
            values[Measure.POWER_LIMIT] = self.power_limit = self._hwmon.power_limit()
        self._last = Sample(began, {name: value for name, value in values.items() if value is not None})
        return self._last

    def _may_be_about_to_suspend(self, now: float, pm: RuntimePm) -> bool:
        """Return whether to leave an idle GPU alone so that it can suspend.

        Each reading restarts the autosuspend timer, and i915's timer is longer than the time between checks.
        """
        values = self._last.values
        if Measure.ASLEEP in values or values.get(Measure.BUSY, 1) >= _IDLE_LOAD:
            return False
        if pm.autosuspend_ms is None or pm.autosuspend_ms > _MAX_AUTOSUSPEND_MS:
            return False
        return now - self._last.time < pm.autosuspend_ms / 1000 + _SUSPEND_SECONDS

    def _search(self, now: float) -> None:
        """Look for the sensors' files.

        The driver creates them after its DRM device, so missing ones are looked for again, less and less
        often.
        """
        if now < self._next_search:
            return
        hwmon = Hwmon.of(self._folder)
        has_counters = self._load.find_counters()
        self._hwmon = hwmon or Hwmon()
        self._sources = list(self._find_sources())
        interval = min(now - self._created, _MAX_SEARCH_INTERVAL_SECONDS)
        self._next_search = float("inf") if hwmon and has_counters else now + interval

    def _find_sources(self) -> Iterator[_Source]:
        yield Measure.CORE_TEMPERATURE, self._hwmon.core_temperatures, 1e-3
        yield Measure.MEMORY_TEMPERATURE, self._hwmon.memory_temperatures, 1e-3
        is_xe = self._driver == "xe"
        # A tile's second GT is its media engine.
        clock = "tile0/gt0/freq0/{}_freq" if is_xe else "drm/card*/gt_{}_freq_mhz"
        reason = "tile*/gt*/freq0/throttle/reason_{}" if is_xe else "drm/card*/gt/gt*/throttle_reason_{}"
        for name, word in _CLOCKS.items():
            yield name, list(self._folder.glob(clock.format(word))), 1e6
        for name, words in _REASONS.items():
            yield name, [file for word in words for file in self._folder.glob(reason.format(word))], 1

    def _from_files(self) -> dict[Measure, float]:
        values = {}
        for name, files, factor in self._sources:
            if numbers := [number for file in files if (number := read_int(file)) is not None]:
                values[name] = round(max(numbers) * factor, 6)
        return values

    def _energy_and_power(self) -> dict[Measure, float | None]:
        """Return the energy and the power. No file has the power, so it comes from two energy readings."""
        energy = self._hwmon.energy()
        if not energy:
            return {}
        now = time.monotonic()
        counter, joules = energy
        then, counter_before, joules_before = self._energy or (float("-inf"), None, 0)
        if now - then >= _POWER_SECONDS:
            comparable = counter == counter_before and joules >= joules_before
            self._power = round((joules - joules_before) / (now - then), 3) if comparable else None
            self._energy = now, counter, joules
        return {Measure.ENERGY: joules, Measure.POWER: self._power}

    def _memory(self) -> dict[Measure, float]:
        if not self._has_memory:
            return {}
        try:
            memory = drm.ask_any(self._nodes, partial(drm.device_memory, driver=self._driver))
        except OSError:
            return {}
        self._has_memory = memory.total > 0
        if memory.used is None:
            return {}
        return {Measure.MEMORY_USED: memory.used, Measure.MEMORY_FREE: memory.total - memory.used}
