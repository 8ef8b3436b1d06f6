"""The files by which the loaders of OpenCL, EGL, Vulkan and GBM find NVIDIA's libraries."""

import json
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuyard.vendors.hardware.host import read_text
from gpuyard.vendors.nvidia.hardware.driver.installation import MULTIARCH, Driver


@dataclass(frozen=True)
class _LoaderFile:
    container_path: str
    library: str
    default: str | None
    """The content to write if the host has the library but not this file. None means that it is optional."""
    other_names: tuple[str, ...] = ()


def _icd(container_path: str, library: str, *other_names: str, **fields: str) -> _LoaderFile:
    content = {"file_format_version": "1.0.0", "ICD": {"library_path": library, **fields}}
    return _LoaderFile(container_path, library, json.dumps(content), other_names)


def _egl_platform(priority: str, name: str) -> _LoaderFile:
    path = f"/usr/share/egl/egl_external_platform.d/{priority}_nvidia_{name}.json"
    return _icd(path, f"libnvidia-egl-{name}.so.1")


_OPENCL = "libnvidia-opencl.so.1"
_GLX = "libGLX_nvidia.so.0"
_LOADER_FILES = (
    _LoaderFile("/etc/OpenCL/vendors/nvidia.icd", _OPENCL, _OPENCL),
    _icd("/usr/share/glvnd/egl_vendor.d/10_nvidia.json", "libEGL_nvidia.so.0"),
    _egl_platform("09", "wayland2"),
    _egl_platform("10", "wayland"),
    _egl_platform("15", "gbm"),
    _egl_platform("20", "xcb"),
    _egl_platform("20", "xlib"),
    _icd(
        "/etc/vulkan/icd.d/nvidia_icd.json",
        _GLX,
        f"vulkan/icd.d/nvidia_icd.{platform.machine()}.json",
        api_version="1.2.0",
    ),
    _LoaderFile(
        "/etc/vulkan/implicit_layer.d/nvidia_layers.json", _GLX, None, ("vulkan/icd.d/nvidia_layers.json",)
    ),
)
_FOLDER_OF_LIBRARY = re.compile(r"/[^\s\"]*/(?=lib[^\s\"/]*\.so)")


def loader_files(driver: Driver) -> Iterator[tuple[str, Path | bytes]]:
    """Yield each file's path in the container, with the host's file or else the content to write."""
    libraries = driver.by_file_name()
    # GKE keeps these files directly in the driver's folder.
    beside = [f"{prefix}/{name}" for prefix in driver.prefixes for name in ("etc", "share", "")]
    folders = ["/etc", *beside, "/usr/local/share", "/usr/share"]
    for file in (file for file in _LOADER_FILES if file.library in libraries):
        names = re.sub("^/(etc|usr/share)/", "", file.container_path), *file.other_names
        path = next(filter(None, (driver.first_file(folders, name) for name in names)), None)
        text = (path and read_text(path)) or ""
        # The library is not in the same folder in a container, where its name alone finds it.
        portable = _FOLDER_OF_LIBRARY.sub("", text) or file.default
        if path and portable == text:
            yield file.container_path, path
        elif portable:
            yield file.container_path, f"{portable}\n".encode()
    if optix := driver.first_file(
        [*(f"{folder}/nvidia" for folder in folders), *driver.folders], "nvoptix.bin"
    ):
        yield "/usr/share/nvidia/nvoptix.bin", optix
    if allocator := libraries.get("libnvidia-allocator.so.1"):
        for folder in (MULTIARCH, "/usr/lib64"):
            yield f"{folder}/gbm/nvidia-drm_gbm.so", allocator
