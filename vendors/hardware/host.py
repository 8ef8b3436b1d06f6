"""The host's file system, which the agent may see under another path than the runtime does."""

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
    root: Path = Path("/")
    """The host's `/`, as this process sees it."""
    runtime_root: Path | None = None
    """The same folder as the container runtime sees it, if that differs."""
    driver_root: str | None = None
    """Where on the host the user-space driver is installed; None to look in the usual places."""
    driver_timeout: float = 10.0
    """Seconds that one call into a driver may take."""
    injected_driver: bool = False
    """Whether to read the GPUs through a driver that another stack has put into this container."""
    hook_dir: Path | None = None
    """The folder to install CDI hooks in, which the runtime sees at the same path. None means no hooks."""
    may_load_modules: bool = False
    """Whether an adapter may load a kernel module that containers need. Only the agent allows that."""

    def __post_init__(self) -> None:
        if not (self.root / "sys").is_dir():
            raise GpuyardError(f"{self.root} is not a host root: it has no sys folder")

    def path(self, name: str) -> Path:
        return _join(self.root, name)

    def runtime_path(self, path: Path) -> str:
        return str((self.runtime_root or self.root) / path.relative_to(self.root))

    def machine(self) -> MachineInfo:
        product = none_if_placeholder(read_text(self.path("/sys/class/dmi/id/product_name")))
        flags = re.search(r"^flags\s*:(.*)", read_text(self.path("/proc/cpuinfo")) or "", re.MULTILINE)
        # Only x86 has that flag. Elsewhere a guest's name may give it away, but nothing proves bare metal.
        guest = re.search("virtual|kvm|qemu", product or "", re.IGNORECASE)
        bare_metal = "hypervisor" not in flags[1].split() if flags else False if guest else None
        return MachineInfo(
            product, bare_metal, self._os(), read_text(self.path("/proc/sys/kernel/osrelease"))
        )

    def _os(self) -> str | None:
        path = resolve(self.root, "/etc/os-release") or resolve(self.root, "/usr/lib/os-release")
        found = dict(re.findall(r"(?m)^(ID|VERSION_ID)=[\"']?([\w.-]+)", (path and read_text(path)) or ""))
        return f"{found['ID']} {found['VERSION_ID']}" if len(found) == 2 else None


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
        return sorted(os.listdir(folder))
    except OSError:
        return []


def resolve(root: Path, name: str) -> Path | None:
    """Follow links as if `root` were `/`: an absolute link in a driver's root stays inside it."""
    pending, done, links = name.split("/"), list[str](), 0
    while pending:
        part = pending.pop(0)
        if part in ("", ".", ".."):
            done = done[:-1] if part == ".." else done
            continue
        try:
            target = os.readlink("/".join((str(root), *done, part)))
        except OSError as error:
            if error.errno != errno.EINVAL:  # That one means: it is there, and is no link.
                return None
            done.append(part)
            continue
        if (links := links + 1) > _MAX_LINKS:
            return None
        done = [] if target.startswith("/") else done
        pending[:0] = target.split("/")
    return root.joinpath(*done)


@lru_cache(maxsize=4096)
def _join(root: Path, name: str) -> Path:
    """Building a Path takes longer than reading the file."""
    return root / name.lstrip("/")
