"""Empty files whose names record what was done to a device, so that a second agent can see it too.

They are not synced to disk, since nothing that they record outlives a reboot.
"""

from pathlib import Path

from gpuyard.vendors.hardware.host import list_names


class MarkerFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def mark(self, driver: str, name: str) -> None:
        self._folder.mkdir(exist_ok=True)
        (self._folder / f"{driver}_{name}").touch()

    def unmark(self, driver: str, name: str) -> None:
        (self._folder / f"{driver}_{name}").unlink(missing_ok=True)

    def names(self, driver: str) -> list[str]:
        prefix = f"{driver}_"
        return [name.removeprefix(prefix) for name in list_names(self._folder) if name.startswith(prefix)]
