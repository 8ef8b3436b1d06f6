"""Marks on disk for what the device plugin has given out, which a second agent can see too.

The kubelet lists a pod's GPUs only a moment after it got them. A mark covers that moment.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from gpuyard.vendors.host import list_names

_FRESH_SECONDS = 5


class Grants:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "grants"

    def mark(self, driver: str, device: str) -> None:
        self._folder.mkdir(exist_ok=True)
        (self._folder / f"{driver}_{device}").touch()

    def is_fresh(self, driver: str, device: str) -> bool:
        with suppress(FileNotFoundError):  # Every prepare asks, so no Path is built.
            marked = os.stat(f"{self._folder}/{driver}_{device}").st_mtime  # noqa: PTH116
            return abs(time.time() - marked) < _FRESH_SECONDS
        return False

    def any(self, driver: str) -> bool:
        return bool(self._devices(driver))

    def forget(self, driver: str) -> None:
        for device in self._devices(driver):
            if not self.is_fresh(driver, device):
                (self._folder / f"{driver}_{device}").unlink(missing_ok=True)

    def _devices(self, driver: str) -> list[str]:
        prefix = f"{driver}_"
        return [name.removeprefix(prefix) for name in list_names(self._folder) if name.startswith(prefix)]
