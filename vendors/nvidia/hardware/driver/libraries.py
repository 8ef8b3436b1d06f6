"""Finds the libraries of one version of NVIDIA's driver, and the names by which they are loaded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuyard.vendors.hardware.host import list_names, resolve

NVML = "libnvidia-ml.so"
CUDA = "libcuda.so"

# These come with the driver, but have version numbers of their own.
_VERSIONED_APART = r"libnvidia-(?:egl-[\w-]+|nvvm70|api)\.so"
# Programs load these names, whether or not the host has such a link.
_MORE_NAMES = {
    CUDA: (CUDA, f"{CUDA}.1"),
    NVML: (f"{NVML}.1",),
    "libnvidia-ptxjitcompiler.so": ("libnvidia-ptxjitcompiler.so.1",),
    "libnvidia-nvvm.so": ("libnvidia-nvvm.so.4",),
    "libnvidia-opencl.so": ("libnvidia-opencl.so.1",),
    "libnvidia-opticalflow.so": ("libnvidia-opticalflow.so", "libnvidia-opticalflow.so.1"),
    "libEGL_nvidia.so": ("libEGL_nvidia.so.0",),
    "libGLX_nvidia.so": ("libGLX_nvidia.so.0",),
    "libvdpau_nvidia.so": ("libvdpau_nvidia.so.1",),
}
_ELF_CLASSES = {b"\x7fELF\x01": 32, b"\x7fELF\x02": 64}


@dataclass(frozen=True)
class Library:
    stem: str
    """The library's name with no version, such as libcuda.so."""
    path: Path
    names: tuple[str, ...]

    @property
    def file_name(self) -> str:
        """The name with the full version, which the file itself need not have."""
        return max(self.names, key=len)


def find_libraries(root: Path, folders: Sequence[str], version: str) -> tuple[Library, ...]:
    """Find the driver's libraries. There is no fixed list: any library with the driver's version counts."""
    # The compiler had a version of its own before it took the driver's.
    pattern = re.compile(
        rf"(lib[\w.+-]+\.so)\.{re.escape(version)}|({_VERSIONED_APART})\.[0-9.]+|(libnvidia-nvvm\.so)\.4\.0\.0"
    )
    listed = [
        (f"{folder}/{name}", name)
        for folder in (*folders, *(f"{folder}/vdpau" for folder in folders))
        if (real := resolve(root, folder))
        for name in list_names(real)
    ]
    files: dict[str, Path] = {}
    names: dict[str, set[str]] = {}
    for location, name in listed:
        match = pattern.fullmatch(name)
        if not match:
            continue
        stem = match[1] or match[2] or match[3]
        if stem not in files:
            path = resolve(root, location)
            if path and path.is_file() and elf_class(path) != 32:
                files[stem] = path
                names[stem] = {name, *_MORE_NAMES.get(stem, ())}
                if match[2] and path.name.startswith(stem):
                    # This library has a version of its own, and its soname ends in that version's first
                    # number.
                    names[stem] |= {path.name, f"{stem}.{name.removeprefix(stem).split('.')[1]}"}
    for _, name in listed:
        # A link counts by its name, because it may already point to a newer driver that is not loaded yet.
        if (match := re.fullmatch(r"(.+\.so)(\.[0-9]+)?", name)) and match[1] in names:
            names[match[1]].add(name)
    return tuple(Library(stem, files[stem], tuple(sorted(names[stem]))) for stem in sorted(files))


def elf_class(path: Path) -> int | None:
    try:
        with path.open("rb") as file:
            return _ELF_CLASSES.get(file.read(5))
    except OSError:
        return None
