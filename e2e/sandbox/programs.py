"""Installs the cluster's programs under build/, from conda-forge and Debian. The host is not changed."""

import asyncio
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler

from e2e.sandbox import apt, commands
from gpuyard.api.errors import GpuyardError

PROJECT = Path(__file__).resolve().parents[2]
CONDA = PROJECT / "build/programs/conda"
DEBIAN = PROJECT / "build/programs/debian"
ARCHITECTURE = platform.machine()

GO_RUNTIME_LIMITS = {"GOGC": "300", "GOMEMLIMIT": "1GiB", "GOMAXPROCS": "1"}
"""These make Go programs spend less CPU, since the suites run dozens of them at once on few cores."""

# The sysroot is RHEL 9's C library, for an image whose loader searches as RHEL's does.
_SYSROOT = f"sysroot_linux-{'64' if ARCHITECTURE == 'x86_64' else ARCHITECTURE} 2.34.*"
_CONDA_PACKAGES = (
    *("kubernetes 1.34.*", "runc", "cni-plugins", "buildah", "kubernetes-helm 4.*", _SYSROOT),
    *("postgresql 17.*", "seaweedfs >=4", "cuda-nvcc-tools 12.*", "actionlint"),
)
# libc6 is for the Debian-style image, the kernel's headers check our ioctls, and buildah wants netavark.
_DEBIAN_PACKAGES = (
    "containerd",
    "etcd-server",
    "busybox-static",
    "libc6",
    "linux-libc-dev",
    "netavark",
    "prometheus",
    "promtool",
)


def install() -> None:
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(install_once, CONDA, _CONDA_PACKAGES, _from_conda),
            pool.submit(install_once, DEBIAN, _DEBIAN_PACKAGES, lambda: apt.unpack(_DEBIAN_PACKAGES, DEBIAN)),
        ]
        for job in jobs:
            job.result()


def environment() -> dict[str, str]:
    """Return the environment for a sandbox process, which must not find the user's own cluster or proxy."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("KUBE", "HELM_", "GPUYARD_", "NODE_NAME"))
        and not name.upper().endswith("_PROXY")
    }
    folders = (CONDA / "bin", DEBIAN / "usr/bin", DEBIAN / "bin", os.environ["PATH"], "/usr/sbin", "/sbin")
    return kept | {"PATH": os.pathsep.join(map(str, folders)), "AWS_EC2_METADATA_DISABLED": "true"}


def find(name: str) -> Path:
    if not (path := shutil.which(name, path=environment()["PATH"])):
        raise GpuyardError(f"{name} is not installed, and the sandbox needs it")
    return Path(path)


def run(*command: str | Path, input: str | None = None, cwd: Path | None = None) -> str:
    return commands.run(*command, input=input, cwd=cwd, env=environment())


def install_once(folder: Path, packages: tuple[str, ...], fetch: Callable[[], None]) -> None:
    """Fill `folder` with `fetch`, unless it already has these packages."""
    stamp = folder / ".installed"
    wanted = ", ".join(packages)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted}\n", end="", flush=True)  # One write keeps two threads' lines apart.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        fetch()
        stamp.write_text(wanted)


def _from_conda() -> None:
    async def fetch(cache: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            _CONDA_PACKAGES,
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, CONDA, cache_dir=cache / "packages", show_progress=False)

    with tempfile.TemporaryDirectory(dir=CONDA.parent) as cache:
        asyncio.run(fetch(Path(cache)))
