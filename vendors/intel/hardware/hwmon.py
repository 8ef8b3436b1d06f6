"""Finds the hwmon files that give a GPU's temperatures, energy and power limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpuyard.vendors.hardware.host import list_names, read_int, read_text
from gpuyard.vendors.intel.profile.upstream import KERNEL_DRIVERS

# Channel 1 is the whole board, and channel 2 is the GPU's package. `max` is the sustained limit (PL1). `cap`
# is the burst limit (PL2), which is the only one that Battlemage GPUs enable.
_LIMITS = ("power1_max", "power2_max", "power1_cap", "power2_cap")
_ENERGIES = ("energy1_input", "energy2_input")


@dataclass(frozen=True)
class Hwmon:
    core_temperatures: Sequence[Path] = ()
    memory_temperatures: Sequence[Path] = ()
    energies: Sequence[Path] = ()
    """The energy counters, best first."""
    limits: Sequence[Path] = ()
    """The power limits, best first."""

    @classmethod
    def of(cls, device_folder: Path) -> Self | None:
        """Find the files in a GPU's sysfs folder.

        Return None if it has none, like an integrated GPU or a VF.
        """
        for folder in sorted(device_folder.glob("hwmon/hwmon*")):
            # A tile's hwmon has a name such as i915_gt0.
            if (driver := read_text(folder / "name")) in KERNEL_DRIVERS:
                names = list_names(folder)
                core, memory = _temperatures(folder, names, driver)
                return cls(
                    *(
                        [folder / name for name in wanted if name in names]
                        for wanted in (core, memory, _ENERGIES, _LIMITS)
                    )
                )
        return None

    @staticmethod
    def critical(temperatures: Sequence[Path]) -> float | None:
        """Return the lowest critical temperature of these sensors in °C. Only newer kernels give any.

        `temp*_max` is no such limit: a Battlemage GPU has 60 °C there, which it passes in normal work.
        """
        limits = (read_int(file.with_name(file.name.replace("_input", "_crit"))) for file in temperatures)
        return min((limit / 1000 for limit in limits if limit and limit > 0), default=None)

    def energy(self) -> tuple[Path, float] | None:
        """Return the first energy counter that works, and its joules.

        On some kernels the board's stays at 0.
        """
        return _first_positive(self.energies)

    def power_limit(self) -> float | None:
        """Return the power limit in watts. A limit that reads 0 is disabled."""
        found = _first_positive(self.limits)
        return found[1] if found else None


def _temperatures(folder: Path, names: Sequence[str], driver: str | None) -> tuple[list[str], list[str]]:
    """Return the core's files and the memory's. Labels count first, as numbers vary between kernels."""
    labelled = {
        read_text(folder / name) or "": name.replace("_label", "_input")
        for name in names
        if name.startswith("temp") and name.endswith("_label")
    }
    if not labelled:
        return (["temp2_input"], ["temp3_input"]) if driver == "xe" else (["temp1_input"], [])
    channels = [name for label, name in labelled.items() if label.startswith("vram")]
    return (
        [labelled["pkg"]] if "pkg" in labelled else [],
        [labelled["vram"]] if "vram" in labelled else channels,
    )


def _first_positive(files: Sequence[Path]) -> tuple[Path, float] | None:
    """Return the first file with a positive value, and that value. hwmon counts in millionths."""
    for file in files:
        if (millionths := read_int(file) or 0) > 0:
            return file, millionths / 10**6
    return None
