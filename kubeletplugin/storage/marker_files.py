"""Empty files whose names say what was done to a device. A second agent can see them too.

They need not outlive a reboot, as nothing that they tell of does.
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
