"""Marks for what the device plugin has given out.

The kubelet lists a pod's GPUs only a moment after it got them. A mark covers that moment.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from gpuyard.kubeletplugin.storage.marker_files import MarkerFiles

_FRESH_SECONDS = 5


class RecentAllocations(MarkerFiles):
    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir / "grants")

    def is_fresh(self, driver: str, device: str) -> bool:
        with suppress(FileNotFoundError):  # Every prepare asks, so no Path is built.
            marked = os.stat(f"{self._folder}/{driver}_{device}").st_mtime  # noqa: PTH116
            return abs(time.time() - marked) < _FRESH_SECONDS
        return False

    def any(self, driver: str) -> bool:
        return bool(self.names(driver))

    def remove_expired(self, driver: str) -> None:
        for device in self.names(driver):
            if not self.is_fresh(driver, device):
                self.unmark(driver, device)
