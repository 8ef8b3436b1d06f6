"""Builds images that are laid out as real GPU workloads' are, and downloads Triton to run in them."""

import shutil
import sys
import tarfile
import tempfile
import zipfile
from functools import partial
from pathlib import Path

from e2e.sandbox import apt, commands, images, nvidia_packages, product_image, programs
from e2e.sandbox.nvidia_packages import CURRENT, NEWER, OLDER, Unavailable
from e2e.sandbox.real_driver import link_tree
from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.storage.atomic import locked

PYTHON = "python:test"
"""Debian with Python and the loaders of OpenCL, EGL and Vulkan. It has no compiler and no driver."""
WITH_COMPAT = {OLDER: "compat-12.2:test", NEWER: "compat-12.4:test"}
"""PYTHON plus that suite's driver as forward-compatibility libraries, cached by ldconfig as in vLLM's."""
COMPAT_FOLDERS = {OLDER: "usr/local/cuda-12.2/compat", NEWER: "usr/local/cuda-12.4/compat"}

_FOLDER = programs.PROJECT / "build/programs/workload-images"
_TRITON = programs.PROJECT / "build/programs/triton"
_TRITON_VERSION = "triton==3.9.0"
_LOADERS = (
    *("clinfo", "ocl-icd-libopencl1", "libegl1", "libglvnd0", "libvulkan1"),
    *("libx11-6", "libxext6", "libxcb1", "libxau6", "libxdmcp6"),
)
_CUDA = ("libcuda.so*", "libnvidia-ptxjitcompiler.so*", "libnvidia-nvvm.so*")


def archive() -> Path:
    """Return an archive of all three images. Building it needs root."""
    versions = tuple(f"images with NVIDIA's {nvidia_packages.version(suite)}" for suite in WITH_COMPAT)
    product_image.unpack_bases()
    with locked(_FOLDER.with_suffix(".lock"), 900):
        programs.install_once(_FOLDER, (*versions, *_LOADERS), _build)
    return _FOLDER / "images.tar"


def triton() -> Path:
    """Return a folder with Triton, to put on PYTHONPATH."""
    with locked(_TRITON.with_suffix(".lock"), 900):
        programs.install_once(_TRITON, (_TRITON_VERSION,), _download_triton)
    return _TRITON


def _build() -> None:
    with tempfile.TemporaryDirectory(dir=_FOLDER) as name:
        scratch = Path(name)
        link_tree(product_image.BASE, root := scratch / "root")
        apt.unpack(_LOADERS, root)
        programs.run("ldconfig", "-r", root)
        base = _layer(root, ["."], scratch / "base.tar")
        layers = {PYTHON: [base]}
        for suite, folder in COMPAT_FOLDERS.items():
            (root / folder).mkdir(parents=True)
            for pattern in _CUDA:
                for path in (nvidia_packages.unpacked(suite) / CURRENT).glob(pattern):
                    shutil.copy(path, root / folder, follow_symlinks=False)
            cuda = root / "usr/local/cuda"
            cuda.unlink(missing_ok=True)
            cuda.symlink_to(f"/{Path(folder).parent}")
            programs.run("ldconfig", "-r", root, f"/{folder}/")
            added = [str(Path(folder).parent), "usr/local/cuda", "etc/ld.so.cache"]
            layers[WITH_COMPAT[suite]] = [base, _layer(root, added, scratch / f"{suite}.tar")]
        images.save(layers, _FOLDER / "images.tar")


def _layer(root: Path, names: list[str], path: Path) -> Path:
    with tarfile.open(path, "w") as tar:
        for name in names:
            tar.add(root / name, name)
    return path


def _download_triton() -> None:
    pip = partial(commands.run, sys.executable, "-m", "pip", "download", "--quiet", "--no-deps")
    with tempfile.TemporaryDirectory(dir=_TRITON) as scratch:
        try:
            pip(
                "--only-binary=:all:",
                f"--python-version={product_image.python()}",
                f"--dest={scratch}",
                _TRITON_VERSION,
            )
        except GpuyardError as error:
            raise Unavailable(f"Triton cannot be downloaded: {error}") from None
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            # The profilers and assemblers are half of its gigabyte, and finding the driver needs none.
            unused = ("triton/backends/nvidia/bin", "triton/backends/nvidia/lib", "triton/backends/amd/lib")
            wheel.extractall(_TRITON, [name for name in wheel.namelist() if not name.startswith(unused)])
