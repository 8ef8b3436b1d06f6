"""Installs the cluster's programs under build/, from conda-forge and Debian. The host is not changed."""

import asyncio
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler

from gpuyard.api.errors import GpuyardError

PROJECT = Path(__file__).resolve().parent.parent
CONDA = PROJECT / "build/programs/conda"
DEBIAN = PROJECT / "build/programs/debian"
ARCHITECTURE = platform.machine()

# The sysroot is RHEL 9's C library, for an image whose loader searches as RHEL's does.
_SYSROOT = f"sysroot_linux-{'64' if ARCHITECTURE == 'x86_64' else ARCHITECTURE} 2.34.*"
_CONDA_PACKAGES = ("kubernetes 1.34.*", "runc", "cni-plugins", _SYSROOT)
# libc6 is for the Debian-style image, and the kernel's headers are for checking our ioctls.
_DEBIAN_PACKAGES = ("containerd", "etcd-server", "busybox-static", "libc6", "linux-libc-dev")


def install() -> None:
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(_once, CONDA, _CONDA_PACKAGES, _from_conda),
            pool.submit(_once, DEBIAN, _DEBIAN_PACKAGES, _from_debian),
        ]
        for job in jobs:
            job.result()


def environment() -> dict[str, str]:
    """For a process in the sandbox, which must not find the user's own cluster or proxy."""
    kept = {
        k: v for k, v in os.environ.items() if not k.upper().startswith(("KUBE", "GPUYARD_", "NODE_NAME"))
    }
    kept = {name: value for name, value in kept.items() if not name.upper().endswith("_PROXY")}
    folders = (CONDA / "bin", DEBIAN / "usr/bin", DEBIAN / "bin", os.environ["PATH"], "/usr/sbin", "/sbin")
    return kept | {"PATH": os.pathsep.join(map(str, folders)), "AWS_EC2_METADATA_DISABLED": "true"}


def find(name: str) -> Path:
    if not (path := shutil.which(name, path=environment()["PATH"])):
        raise GpuyardError(f"{name} is not installed, and the sandbox needs it")
    return Path(path)


def run(*command: str | Path, input: str | None = None, cwd: Path | None = None) -> str:
    done = subprocess.run(command, input=input, cwd=cwd, env=environment(), capture_output=True, text=True)
    if done.returncode:
        raise GpuyardError(f"`{' '.join(map(str, command))}` failed: {done.stderr.strip() or done.stdout}")
    return done.stdout


def _once(folder: Path, packages: tuple[str, ...], fetch: Callable[[], None]) -> None:
    stamp, wanted = folder / ".installed", ", ".join(packages)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted}\n", end="", flush=True)  # One write, as two threads print.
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


def _from_debian() -> None:
    if not shutil.which("apt-get"):
        raise GpuyardError(
            "the sandbox gets containerd and etcd with apt-get: use Debian 12+ or Ubuntu 24.04+"
        )
    with tempfile.TemporaryDirectory(dir=DEBIAN.parent) as name:
        state = Path(name)
        for folder in ("lists/partial", "archives/partial", "none"):
            (state / folder).mkdir(parents=True)
        options = {
            "Dir::State::lists": state / "lists",
            "Dir::Cache": state,
            "Dir::State::status": os.devnull,
        }
        if source := _trixie_source():
            (state / "sources.list").write_text(source)
            options |= {
                "Dir::Etc::sourcelist": state / "sources.list",
                "Dir::Etc::sourceparts": state / "none",
            }
        apt = ["apt-get", "-q", *(f"-o{key}={value}" for key, value in options.items())]
        # Not through `run`: these two may need the user's proxy.
        for step in (["update"], ["download", *_DEBIAN_PACKAGES]):
            done = subprocess.run([*apt, *step], cwd=state, capture_output=True, text=True)
            if done.returncode:
                raise GpuyardError(f"apt-get {step[0]} failed: {done.stderr.strip()}")
        for package in state.glob("*.deb"):
            run("dpkg", "-x", package, DEBIAN)


def _trixie_source() -> str | None:
    """Debian 12's containerd has no CDI, but Debian 13's runs on it. Use this machine's own mirror."""
    if platform.freedesktop_os_release().get("VERSION_CODENAME") != "bookworm":
        return None
    targets = run(
        "apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)"
    )
    mirrors = [line.split()[-1] for line in targets.splitlines() if line.startswith("bookworm main ")]
    if not mirrors:
        raise GpuyardError("apt has no source for Debian's main archive")
    mirror = next((mirror for mirror in mirrors if "debian" in mirror), mirrors[0])
    return f"deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} trixie main\n"
