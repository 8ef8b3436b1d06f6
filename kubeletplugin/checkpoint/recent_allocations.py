"""Marks the devices that the device plugin has just allocated, or that are being repartitioned.

The kubelet lists a pod's GPUs only a moment after it got them. A marker keeps claims away for that moment.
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
        with suppress(FileNotFoundError):  # Every prepare calls this, so it saves the time of making a Path.
            marked_at = os.stat(f"{self._folder}/{driver}_{device}").st_mtime  # noqa: PTH116
            return abs(time.time() - marked_at) < _FRESH_SECONDS
        return False

    def remove_expired(self, driver: str) -> None:
        for device in self.names(driver):
            if not self.is_fresh(driver, device):
                self.unmark(driver, device)
