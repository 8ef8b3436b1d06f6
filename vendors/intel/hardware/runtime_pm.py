"""Reads a GPU's runtime power management. Unlike the driver's own files, these do not wake the GPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpuyard.vendors.hardware.host import read_int, read_text


@dataclass(frozen=True)
class RuntimePm:
    suspended: bool
    active_ms: int | None = None
    suspended_ms: int | None = None
    autosuspend_ms: int | None = None
    """How long after its last use the GPU suspends. It is None if the GPU never does."""

    @classmethod
    def of(cls, device_folder: Path) -> Self:
        folder = device_folder / "power"
        suspended = read_text(folder / "runtime_status") in ("suspended", "suspending")
        if read_text(folder / "control") != "auto":
            return cls(suspended)
        delay = read_int(folder / "autosuspend_delay_ms")
        return cls(
            suspended,
            read_int(folder / "runtime_active_time"),
            read_int(folder / "runtime_suspended_time"),
            delay if delay is not None and delay >= 0 else None,
        )
