"""Unpacks NVIDIA's real user-space drivers from Debian's non-free packages. They must never be shipped."""

from pathlib import Path

from e2e.sandbox import apt, programs
from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.storage.atomic import locked

OLDER = "bookworm"
NEWER = "trixie"
"""The Debian suites, which have the driver branches 535 and 550."""
LIBRARIES = f"usr/lib/{programs.ARCHITECTURE}-linux-gnu"
CURRENT = f"{LIBRARIES}/nvidia/current"

_COMPUTE = ("libcuda1", "libnvidia-ml1", "libnvidia-ptxjitcompiler1", "libnvidia-nvvm4")
_PROGRAMS = ("nvidia-smi", "nvidia-cuda-mps", "nvidia-persistenced")
_OTHER_APIS = (
    *("nvidia-opencl-icd", "nvidia-opencl-common", "libnvidia-encode1", "libnvcuvid1"),
    *("libegl-nvidia0", "nvidia-egl-common", "libglx-nvidia0", "nvidia-vulkan-common"),
    *("libnvidia-glcore", "libnvidia-eglcore", "libnvidia-glvkspirv", "libnvidia-gpucomp"),
)
_PACKAGES = {OLDER: (*_COMPUTE, *_PROGRAMS), NEWER: (*_COMPUTE, *_PROGRAMS, *_OTHER_APIS)}


class Unavailable(GpuyardError):
    """Something that a test needs from outside cannot be downloaded here. The message is a reason to skip."""


def unpacked(suite: str = NEWER) -> Path:
    """Return the folder with that suite's packages, which are downloaded at the first call."""
    folder = programs.PROJECT / f"build/programs/nvidia-{suite}"
    packages = _PACKAGES[suite]
    with locked(folder.with_suffix(".lock"), 900):
        try:
            programs.install_once(folder, packages, lambda: apt.unpack(packages, folder, suite=suite))
        except GpuyardError as error:
            raise Unavailable(f"NVIDIA's packages of Debian {suite} cannot be downloaded: {error}") from None
    return folder


def version(suite: str = NEWER) -> str:
    (library,) = (unpacked(suite) / CURRENT).glob("libcuda.so.*.*")
    return library.name.removeprefix("libcuda.so.")
