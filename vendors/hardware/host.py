"""Reads the host's file system, which the agent may see under a different path than the container runtime."""

import errno
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import MachineInfo
from gpuyard.domain.serials import none_if_placeholder

_MAX_LINKS = 40
_MAX_ATTRIBUTE_BYTES = 65536


@dataclass(frozen=True)
class Host:
    """Where a host's files are, and what a backend is allowed to do there."""

    root: Path = Path("/")
    """The host's `/`, as this process sees it."""
    runtime_root: Path | None = None
    """The host's `/` as the container runtime sees it, if that differs from `root`."""
    driver_root: str | None = None
    """Where on the host the user-space driver is installed. With None, the usual places are searched."""
    driver_timeout: float = 10.0
    """The seconds that one call into a driver may take."""
    injected_driver: bool = False
    """Whether to read the GPUs through a driver that another GPU stack has put into this container."""
    hook_dir: Path | None = None
    """The folder to install CDI hooks in, which the runtime sees at the same path. None means no hooks."""
    may_load_modules: bool = False
    """Whether a backend may load a kernel module that containers need. Only the agent allows that."""

    def __post_init__(self) -> None:
        if not (self.root / "sys").is_dir():
            raise GpuyardError(f"{self.root} is not a host root: it has no sys folder")

    def path(self, name: str) -> Path:
        """Return where this process sees the host's path `name`."""
        return _join(self.root, name)

    def runtime_path(self, path: Path) -> str:
        """Return where the container runtime sees a path that `path` returned."""
        return str((self.runtime_root or self.root) / path.relative_to(self.root))

    def machine(self) -> MachineInfo:
        product = none_if_placeholder(read_text(self.path("/sys/class/dmi/id/product_name")))
        kernel = read_text(self.path("/proc/sys/kernel/osrelease"))
        return MachineInfo(product, self._is_bare_metal(product), self._os(), kernel)

    def _is_bare_metal(self, product: str | None) -> bool | None:
        flags = re.search(r"^flags\s*:(.*)", read_text(self.path("/proc/cpuinfo")) or "", re.MULTILINE)
        if flags:
            return "hypervisor" not in flags[1].split()
        # Only x86 has those flags. Elsewhere a name can reveal a guest, but nothing proves bare metal.
        if re.search("virtual|kvm|qemu", product or "", re.IGNORECASE):
            return False
        return None

    def _os(self) -> str | None:
        path = resolve(self.root, "/etc/os-release") or resolve(self.root, "/usr/lib/os-release")
        found = dict(re.findall(r"(?m)^(ID|VERSION_ID)=[\"']?([\w.-]+)", (path and read_text(path)) or ""))
        return f"{found['ID']} {found['VERSION_ID']}" if len(found) == 2 else None


def read_text(path: Path) -> str | None:
    """Return a value from sysfs or procfs, or None if it is absent, empty or unreadable."""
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
    """Return the sorted names in a folder, or none if it cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def resolve(root: Path, name: str) -> Path | None:
    """Follow links as if `root` were `/`, so that they cannot lead out of it. Return None if it is absent."""
    pending = name.split("/")
    resolved: list[str] = []
    links = 0
    while pending:
        part = pending.pop(0)
        if part in ("", "."):
            continue
        if part == "..":
            resolved = resolved[:-1]
            continue
        try:
            target = os.readlink("/".join((str(root), *resolved, part)))
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL means that the file exists and is not a link.
                return None
            resolved.append(part)
            continue
        links += 1
        if links > _MAX_LINKS:
            return None
        if target.startswith("/"):
            resolved = []
        pending = target.split("/") + pending
    return root.joinpath(*resolved)


@lru_cache(maxsize=4096)
def _join(root: Path, name: str) -> Path:
    """Join two paths. This is cached, because building a Path takes longer than reading a sysfs file."""
    return root / name.lstrip("/")
