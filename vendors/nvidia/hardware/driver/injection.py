"""The container edits that bring the host's driver into any image.

Each library is mounted once. The hook in `vendors/cdi_hooks/nvidia-driver` then links its names to that
mount, and makes the image's loader take it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.container_edits import ContainerEdits, Hook, Mount
from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.hardware import hook_install, search_paths
from gpuyard.vendors.hardware.host import read_text, resolve
from gpuyard.vendors.nvidia.hardware.driver.installation import MULTIARCH, SMI, Driver
from gpuyard.vendors.nvidia.hardware.driver.libraries import CUDA
from gpuyard.vendors.nvidia.hardware.driver.loader_files import loader_files

_HOOK = "nvidia-driver"
_HOOK_SECONDS = 20
_MOUNT_FOLDER = "/usr/lib/gpuyard/nvidia"
# Loaders of Debian's and of RHEL's kind search the first two. CUDA images have the third on LD_LIBRARY_PATH.
_LINK_FOLDERS = (MULTIARCH, "/usr/lib64", "/usr/local/nvidia/lib64")
# CUDA images set this to `all`, for which NVIDIA's runtime, if the node has it, would add every GPU.
_ENV = ("NVIDIA_VISIBLE_DEVICES=void",)
_JIT_COMPILER = "libnvidia-ptxjitcompiler.so"
# NVIDIA's forward-compatibility packages list every other brand. On these, CUDA would give error 804.
_BRANDS_WITHOUT_COMPAT = (None, "NVS", "Grid", "GeForce", "Titan", "GeForceRTX", "TitanRTX")


@dataclass(frozen=True)
class _Files:
    """The edits that depend only on the driver. They are cached, because every prepare needs them."""

    mounts: tuple[Mount, ...]
    to_write: Mapping[str, bytes]
    missing: tuple[str, ...]
    hook_arguments: tuple[str, ...]
    mounts_with_hook: tuple[Mount, ...]
    mounts_without_hook: tuple[Mount, ...]


def driver_edits(driver: Driver, gpus: Sequence[Gpu]) -> ContainerEdits:
    """Return the mounts, variables and hook that give a container the driver."""
    files = _files(driver)
    mounts = files.mounts + driver.sockets()
    missing = files.missing
    for path, content in files.to_write.items():
        try:
            mounts += (
                Mount(hook_install.install_file(driver.host, PurePosixPath(path).name, content), path),
            )
        except GpuyardError as error:
            missing += (f"containers get no {path}, since the host has none that fits and {error}",)
    try:
        program = hook_install.install_hook(driver.host, _HOOK)
    except GpuyardError as error:
        missing += (f"the CDI hook cannot run, so an image's stale driver may be loaded: {error}",)
        return ContainerEdits(mounts=files.mounts_without_hook + mounts, env=_ENV, missing=missing)
    # The hook's own timeout is shorter than the runtime's, because the hook can say what happened.
    hook = Hook(program, (*files.hook_arguments, *_compat_arguments(gpus)), _HOOK_SECONDS + 5)
    return ContainerEdits(mounts=files.mounts_with_hook + mounts, env=_ENV, hooks=(hook,), missing=missing)


@lru_cache(maxsize=4)
def _files(driver: Driver) -> _Files:
    stems = {library.stem for library in driver.libraries}
    if CUDA not in stems:
        raise GpuyardError(f"{CUDA}.{driver.version} is missing: install it beside {driver.nvml}")
    missing = []
    if _JIT_COMPILER not in stems:
        missing.append(f"{_JIT_COMPILER}.{driver.version} is missing, so CUDA cannot compile PTX; install it")
    if not driver.smi():
        missing.append(f"{SMI} is missing, so pods lack it, and resets and time slicing fail; install it")

    def mounts(paths: dict[str, Path]) -> tuple[Mount, ...]:
        return tuple(Mount(driver.host.runtime_path(path), name) for name, path in paths.items())

    described = dict(loader_files(driver))
    links = {name: library for library in driver.libraries for name in library.names}
    return _Files(
        mounts=mounts(
            {f"/usr/bin/{name}": path for name, path in driver.programs.items()}
            | {name: source for name, source in described.items() if isinstance(source, Path)}
            | dict(_firmware(driver))
        ),
        to_write={name: source for name, source in described.items() if isinstance(source, bytes)},
        missing=tuple(missing),
        hook_arguments=(
            f"--driver-version={driver.version}",
            f"--timeout={_HOOK_SECONDS}",
            *(f"--link-folder={folder}" for folder in _LINK_FOLDERS),
            *(f"--link={name}={_MOUNT_FOLDER}/{library.file_name}" for name, library in links.items()),
        ),
        mounts_with_hook=mounts(
            {f"{_MOUNT_FOLDER}/{library.file_name}": library.path for library in driver.libraries}
        ),
        mounts_without_hook=mounts(
            {f"{folder}/{name}": library.path for folder in _LINK_FOLDERS for name, library in links.items()}
        ),
    )


def _compat_arguments(gpus: Sequence[Gpu]) -> Iterator[str]:
    for gpu in gpus:
        if gpu.nodes and gpu.details.get("brand") in _BRANDS_WITHOUT_COMPAT:
            yield f"--no-compat-minor={gpu.nodes[0].removeprefix('/dev/nvidia')}"


def _firmware(driver: Driver) -> Iterator[tuple[str, Path]]:
    """Yield the GSP firmware files, from the folders that the kernel searches.

    A later file replaces an earlier one, so the folder that the kernel was configured with comes last.
    """
    configured = read_text(driver.host.path("/sys/module/firmware_class/parameters/path"))
    roots = [(driver.host.root, configured)] if configured else []
    roots += [(driver.root, folder) for folder in ("/lib/firmware/updates", "/lib/firmware", "/firmware")]
    for root, folder in reversed(roots):
        for name in search_paths.matching(root, f"{folder}/nvidia/{driver.version}/gsp*.bin"):
            if path := resolve(root, name):
                yield f"/lib/firmware/nvidia/{driver.version}/{PurePosixPath(name).name}", path
