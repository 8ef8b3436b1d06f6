"""What has been done to devices for claims. Each is noted before it is done, and forgotten once it is undone.

So whatever a crash leaves behind is known, with or without the checkpoint.
"""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from gpuyard.kubeletplugin.storage.marker_files import MarkerFiles


class MutationKind(StrEnum):
    MADE = "made"
    TUNED = "tuned"
    REBOUND = "rebound"


class DeviceMutation(NamedTuple):
    device: str
    kind: MutationKind
    detail: str = ""
    """The setting that was tuned, or the kernel driver that it had."""


class UndoLog:
    def __init__(self, state_dir: Path, driver: str) -> None:
        self._marks = MarkerFiles(state_dir / "alterations-v1")
        self._driver = driver

    def record(self, alteration: DeviceMutation) -> None:
        self._marks.mark(self._driver, "_".join(alteration))

    def remove(self, alteration: DeviceMutation) -> None:
        self._marks.unmark(self._driver, "_".join(alteration))

    def all(self) -> list[DeviceMutation]:
        found = []
        for name in self._marks.names(self._driver):
            with suppress(ValueError):  # A later release may know more deeds.
                device, deed, detail = name.split("_", 2)
                found.append(DeviceMutation(device, MutationKind(deed), detail))
        return found
