"""Records the changes that were made to devices for claims, so that they can be undone.

Each change is recorded before it is made, and removed once it is undone. Whatever a crash leaves behind is
therefore known, with or without the checkpoint.
"""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from gpuyard.kubeletplugin.storage.marker_files import MarkerFiles


class MutationKind(StrEnum):
    MADE = "made"
    """A partition was created."""
    TUNED = "tuned"
    """The time slice or the compute mode was set."""
    REBOUND = "rebound"
    """The GPU was bound to VFIO."""


class DeviceMutation(NamedTuple):
    device: str
    kind: MutationKind
    detail: str = ""
    """The setting that was changed, or the kernel driver that the GPU had before."""


class UndoLog:
    def __init__(self, state_dir: Path, driver: str) -> None:
        self._markers = MarkerFiles(state_dir / "alterations-v1")
        self._driver = driver

    def record(self, mutation: DeviceMutation) -> None:
        self._markers.mark(self._driver, "_".join(mutation))

    def remove(self, mutation: DeviceMutation) -> None:
        self._markers.unmark(self._driver, "_".join(mutation))

    def all(self) -> list[DeviceMutation]:
        mutations = []
        for name in self._markers.names(self._driver):
            with suppress(ValueError):  # A later release may have recorded a kind that this one lacks.
                device, kind, detail = name.split("_", 2)
                mutations.append(DeviceMutation(device, MutationKind(kind), detail))
        return mutations
