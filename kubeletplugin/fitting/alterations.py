"""What has been done to devices for claims. Each is noted before it is done, and forgotten once it is undone.

So whatever a crash leaves behind is known, with or without the checkpoint.
"""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from gpuyard.kubeletplugin.marks import Marks


class Deed(StrEnum):
    MADE = "made"
    TUNED = "tuned"
    REBOUND = "rebound"


class Alteration(NamedTuple):
    device: str
    deed: Deed
    detail: str = ""
    """The setting that was tuned, or the kernel driver that it had."""


class Alterations:
    def __init__(self, state_dir: Path, driver: str) -> None:
        self._marks = Marks(state_dir / "alterations-v1")
        self._driver = driver

    def note(self, alteration: Alteration) -> None:
        self._marks.mark(self._driver, "_".join(alteration))

    def forget(self, alteration: Alteration) -> None:
        self._marks.unmark(self._driver, "_".join(alteration))

    def all(self) -> list[Alteration]:
        found = []
        for name in self._marks.names(self._driver):
            with suppress(ValueError):  # A later release may know more deeds.
                device, deed, detail = name.split("_", 2)
                found.append(Alteration(device, Deed(deed), detail))
        return found
