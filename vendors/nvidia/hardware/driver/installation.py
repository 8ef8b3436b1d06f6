"""Finds NVIDIA's user-space driver on the host."""

import os
import platform
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

from gpuyard.api.errors import GpuyardError
from gpuyard.api.names import LIBRARY_PATH
from gpuyard.domain.container_edits import Mount
from gpuyard.vendors.hardware import search_paths
from gpuyard.vendors.hardware.host import Host, read_text, resolve
from gpuyard.vendors.nvidia.hardware.driver.libraries import NVML, Library, elf_class, find_libraries

MULTIARCH = f"/usr/lib/{platform.machine()}-linux-gnu"
SMI = "nvidia-smi"

# These are a driver container's root, the host's own root, and the folder that GKE's installer fills.
_ROOTS = ("/run/nvidia/driver", "/", "/home/kubernetes/bin/nvidia")
# Loaders and shells search these without being told to.
_DEFAULT_LIBRARY_FOLDERS = (
    MULTIARCH,
    "/usr/lib64",
    MULTIARCH.removeprefix("/usr"),
    "/lib64",
    "/usr/lib",
    "/",
)
_DEFAULT_PROGRAM_FOLDERS = ("/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/bin", "/sbin")
# NVIDIA's own DRA driver looks here too.
_MORE_PROGRAM_FOLDERS = ("/opt/bin", "/usr/local/nvidia/bin")
# Only these trees are searched. Elsewhere, a pod's volume or image could have a file of the same name.
_SYSTEM_TREES = ("/usr", "/opt/*nvidia*")
_SEARCH_AGAIN_SECONDS = 300

_DRIVER_LIBRARY = re.compile(r"lib(cuda|nv|.*_nvidia)")
_MPS = ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server")
_PROGRAMS = (SMI, *_MPS, "nvidia-debugdump", "nvidia-persistenced", "nvidia-imex", "nvidia-imex-ctl")
_SOCKETS = ("/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket")


@dataclass(frozen=True, eq=False)
class Driver:
    """One installed version of NVIDIA's user-space driver."""

    host: Host
    root: Path
    folders: tuple[str, ...]
    """The folders under `root` that may have its libraries, best first."""
    nvml: Path
    stamp: tuple[object, ...]
    """A value that changes after an upgrade, and after one of the driver's packages is added or removed."""

    def is_installed(self) -> bool:
        """Return whether the driver's files are still as they were when it was found."""
        return self.stamp == _stamp(self.root, self.nvml)

    @property
    def is_containerized(self) -> bool:
        return self.root == self.host.path(_ROOTS[0])

    @property
    def version(self) -> str:
        return self.nvml.name.removeprefix(f"{NVML}.")

    @cached_property
    def libraries(self) -> tuple[Library, ...]:
        return find_libraries(self.root, self.folders, self.version)

    @cached_property
    def prefixes(self) -> list[str]:
        """The folders above NVML, nearest first. The driver's bin, etc and share are in one of them."""
        return [str(folder) for folder in PurePosixPath("/", self.nvml.relative_to(self.root)).parents]

    @cached_property
    def programs(self) -> dict[str, Path]:
        beside = [f"{prefix}/{name}" for prefix in self.prefixes for name in ("bin", "sbin")]
        folders = [*beside, *_program_folders(self.root)]
        if not all(self.first_file(folders, name) for name in (SMI, *_MPS)):
            folders += search_paths.folders_with(self.root, _system_trees(self.root), _PROGRAMS.__contains__)
        return {name: path for name in _PROGRAMS if (path := self.first_file(folders, name))}

    def smi(self) -> Path | None:
        return self.programs.get(SMI)

    def by_file_name(self) -> dict[str, Path]:
        """Return the driver's programs and libraries, under every name by which they are run or loaded."""
        return self.programs | {name: library.path for library in self.libraries for name in library.names}

    def sockets(self) -> tuple[Mount, ...]:
        """Return mounts for the daemons' sockets.

        This is not cached: a mount with no source fails the container.
        """
        paths = {name: resolve(self.root, name) for name in _SOCKETS}
        return tuple(Mount(self.host.runtime_path(path), name, True) for name, path in paths.items() if path)

    def first_file(self, folders: Iterable[str], name: str) -> Path | None:
        paths = (resolve(self.root, f"{folder}/{name}") for folder in folders)
        return next((path for path in paths if path and path.is_file()), None)


def find_driver(host: Host) -> Driver:
    """Find the driver that matches the loaded kernel module, or raise GpuyardError."""
    loaded = read_text(host.path("/sys/module/nvidia/version"))
    places = (host.driver_root,) if host.driver_root else _ROOTS
    roots = [root for place in places if (root := resolve(host.root, place))]
    for root, folder, name in _candidates(roots, loaded):
        nvml = resolve(root, f"{folder}/{name}")
        if nvml and elf_class(nvml) == 64:
            folders = f"/{nvml.parent.relative_to(root)}", folder, *_library_folders(root)
            return Driver(host, root, tuple(dict.fromkeys(folders)), nvml, _stamp(root, nvml))
    raise GpuyardError(
        f"{NVML}.1 is not under {' or '.join(places)}; install the driver or set --driver-root"
    )


def injected_driver(host: Host) -> Driver | None:
    """Find a driver in this process's own root.

    It serves for reading GPUs, but not for containers, because its files have no path on the host.
    """
    root = Path("/")
    named = [str(Path(name).absolute()) for name in os.environ.get(LIBRARY_PATH, "").split(":") if name]
    for folder in (*named, *_library_folders(root)):
        nvml = Path(folder, f"{NVML}.1").resolve()
        if elf_class(nvml) == 64:
            return Driver(host, root, (folder,), nvml, _stamp(root, nvml))
    return None


def _candidates(roots: list[Path], loaded: str | None) -> Iterator[tuple[Path, str, str]]:
    """Yield the root, folder and name of each possible NVML.

    Two versions can be installed at once. That of the loaded kernel module comes first, because only it
    works.
    """
    declared = [(root, folder) for root in roots for folder in _library_folders(root)]
    if loaded:
        name = f"{NVML}.{loaded}"
        period = time.monotonic() // _SEARCH_AGAIN_SECONDS
        yield from ((root, folder, name) for root, folder in declared)
        yield from ((root, folder, name) for root in roots for folder in _search(root, name, period))
    yield from ((root, folder, f"{NVML}.1") for root, folder in declared)


@lru_cache(maxsize=8)
def _search(root: Path, name: str, _period: float) -> list[str]:
    """Search the system's trees for a file, once in each `_period`.

    While a host has no driver, every scan asks for it, and the search is too slow to repeat that often.
    """
    return search_paths.folders_with(root, _system_trees(root), name.__eq__)


def _system_trees(root: Path) -> list[str]:
    return [tree for pattern in _SYSTEM_TREES for tree in search_paths.matching(root, pattern)]


def _library_folders(root: Path) -> list[str]:
    with_smi = (resolve(root, f"{folder}/{SMI}") for folder in _program_folders(root))
    prefixes = [f"/{smi.relative_to(root).parent.parent}" for smi in with_smi if smi]
    folders = (
        *search_paths.loader_folders(root, _DRIVER_LIBRARY),
        *_DEFAULT_LIBRARY_FOLDERS,
        f"{MULTIARCH}/nvidia/current",
        *(f"{prefix}/{name}" for prefix in prefixes for name in ("lib64", "lib")),
    )
    return list(dict.fromkeys(folders))


def _program_folders(root: Path) -> list[str]:
    declared = search_paths.program_folders(root, "nvidia*.service")
    return list(dict.fromkeys((*_DEFAULT_PROGRAM_FOLDERS, *declared, *_MORE_PROGRAM_FOLDERS)))


def _stamp(root: Path, nvml: Path) -> tuple[object, ...]:
    names = str(nvml), str(nvml.parent), f"{root}/etc/ld.so.cache", f"{root}/usr/bin"
    return tuple(map(_identity, names))


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - Every prepare passes here, and a Path costs more than the call.
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
