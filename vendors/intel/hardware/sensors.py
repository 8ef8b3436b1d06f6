"""What i915 and xe measure of a card, from sysfs. Every file is optional, and a read may block."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuyard.api.telemetry import Measure, Sample
from gpuyard.vendors.host import read_int, read_text

_CLOCKS = {Measure.CORE_CLOCK: "act", Measure.CORE_CLOCK_REQUESTED: "cur", Measure.CORE_CLOCK_LIMIT: "max"}
_REASONS = {
    Measure.POWER_THROTTLED: ("pl1", "pl2", "pl4", "vr_tdc"),
    Measure.HEAT_THROTTLED: ("thermal", "ratl", "vr_thermalert"),
    Measure.OTHERWISE_THROTTLED: ("prochot",),
}
# An energy counter moves in steps, so a shorter span says little about power.
_POWER_SECONDS = 0.5

_Source = tuple[Measure, list[Path], float]
"""The highest value in these files counts, times the factor."""


class Sensors:
    """For one binding of the driver, which may number the files anew."""

    def __init__(self, folder: Path, driver: str | None) -> None:
        self._folder = folder
        self._driver = driver
        self._sources: list[_Source] = []
        self._energy: tuple[float, float] | None = None
        self._power: float | None = None

    def read(self) -> Sample:
        began, values = time.monotonic(), dict[str, float]()
        # Reading would wake it. It has nothing to report, and is not hot.
        if read_text(self._folder / "power/runtime_status") == "suspended":
            return Sample(began, {Measure.ASLEEP: 1})
        # The driver makes its sensors after its DRM device, so they may not have been there last time.
        if not any(name is Measure.ENERGY and files for name, files, _ in self._sources):
            self._sources = list(self._find())
        for name, files, factor in self._sources:
            if numbers := [number for file in files if (number := read_int(file)) is not None]:
                values[name] = round(max(numbers) * factor, 6)
        if not values.get(Measure.POWER_LIMIT):  # 0 is none.
            values.pop(Measure.POWER_LIMIT, None)
        if (power := self._power_since(began, values.get(Measure.ENERGY))) is not None:
            values[Measure.POWER] = power
        return Sample(began, values)

    def _power_since(self, now: float, joules: float | None) -> float | None:
        """No file has it."""
        if joules is None:
            return None
        then, before = self._energy or (float("-inf"), float("inf"))
        if now - then >= _POWER_SECONDS:
            self._energy = now, joules
            self._power = round((joules - before) / (now - then), 3) if joules >= before else None
        return self._power

    def _find(self) -> Iterator[_Source]:
        is_xe, folder = self._driver == "xe", self._folder
        for hwmon in folder.glob("hwmon/hwmon*"):
            if read_text(hwmon / "name") == self._driver:  # Not a tile's.
                yield Measure.CORE_TEMPERATURE, _channel(hwmon, "temp", "pkg", 2 if is_xe else 1), 1e-3
                yield Measure.MEMORY_TEMPERATURE, _channel(hwmon, "temp", "vram", 3), 1e-3
                yield Measure.ENERGY, _channel(hwmon, "energy", "card", 1, 2), 1e-6
                yield Measure.POWER_LIMIT, _first(hwmon / f"power{n}_max" for n in (1, 2)), 1e-6
        # A tile's second GT is its media engine.
        clock = "tile0/gt0/freq0/{}_freq" if is_xe else "drm/card*/gt_{}_freq_mhz"
        reason = "tile*/gt*/freq0/throttle/reason_{}" if is_xe else "drm/card*/gt/gt*/throttle_reason_{}"
        for name, word in _CLOCKS.items():
            yield name, list(folder.glob(clock.format(word))), 1e6
        for name, words in _REASONS.items():
            yield name, [file for word in words for file in folder.glob(reason.format(word))], 1


def _channel(hwmon: Path, quantity: str, label: str, *usual: int) -> list[Path]:
    """xe has renumbered its channels between kernels, so a label counts first."""
    labels = {read_text(file): file.name for file in hwmon.glob(f"{quantity}*_label")}
    if label in labels:
        return [hwmon / labels[label].replace("_label", "_input")]
    # A temperature that is labelled as something else would trip the wrong threshold.
    return [] if labels and quantity == "temp" else _first(hwmon / f"{quantity}{n}_input" for n in usual)


def _first(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if file.exists()][:1]
