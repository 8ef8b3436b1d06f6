"""The host's file system, which the agent may see under another path than the runtime does."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpuyard.api.errors import GpuyardError

_MAX_LINKS = 40
_MAX_ATTRIBUTE_BYTES = 65536


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")
    """The host's `/`, as this process sees it."""
    runtime_root: Path | None = None
    """The same folder as the container runtime sees it, if that differs."""
    driver_root: str | None = None
    """Where on the host the user-space driver is installed; None to look in the usual places."""
    driver_timeout: float = 10.0
    """Seconds that one call into a driver may take."""

    def __post_init__(self) -> None:
        if not (self.root / "sys").is_dir():
            raise GpuyardError(f"{self.root} is not a host root: it has no sys folder")

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/")

    def runtime_path(self, path: Path) -> str:
        return str((self.runtime_root or self.root) / path.relative_to(self.root))

    def machine(self) -> str | None:
        return read_text(self.path("/sys/class/dmi/id/product_name"))


def read_text(path: Path) -> str | None:
    """A sysfs or procfs value; None if it is absent, empty or unreadable."""
    try:
        with path.open("rb") as file:
            return file.read(_MAX_ATTRIBUTE_BYTES).decode(errors="replace").strip() or None
    except OSError:
        return None


def read_int(path: Path, base: int = 10) -> int | None:
    try:
        number = int(read_text(path) or "", base)
    except ValueError:
        return None
    return number if number.bit_length() < 64 else None


def list_names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 - library folders are too large for Path objects
    except OSError:
        return []


def resolve(root: Path, name: str) -> Path | None:
    """Follow links as if `root` were `/`: an absolute link in a driver's root stays inside it."""
    pending, done, links = list(PurePosixPath("/", name).parts[1:]), list[str](), 0
    while pending:
        part = pending.pop(0)
        if part == "..":
            done = done[:-1]
            continue
        try:
            target = root.joinpath(*done, part).readlink()
        except OSError:
            done.append(part)
            continue
        if (links := links + 1) > _MAX_LINKS:
            return None
        if target.is_absolute():
            done, target = [], target.relative_to(target.anchor)
        pending[:0] = target.parts
    path = root.joinpath(*done)
    return path if os.path.lexists(path) else None
