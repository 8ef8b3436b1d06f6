"""Installs the CDI hooks, and files that containers mount, where the container runtime can reach them.

They stay when the agent stops, since a container may restart while none runs. A file's name has a digest of
its content, so two agents of different releases never replace a file that the other's specs refer to.
"""

import hashlib
import os
import platform
import tempfile
from functools import cache, lru_cache
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware.host import Host

PROGRAMS = Path(__file__).parent.with_name("cdi_hooks") / "bin"


def install_hook(host: Host, name: str) -> str:
    """Install the hook that is built from `cdi_hooks/<name>`, and return its path or raise why not."""
    path = install_file(host, name, _program(name), 0o755)
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        raise GpuyardError(f"{host.hook_dir} is mounted with noexec")
    return path


def install_file(host: Host, name: str, content: bytes, mode: int = 0o644) -> str:
    """Write a file into the host's folder for hooks, unless it is already there, and return its path."""
    if not host.hook_dir:
        raise GpuyardError("no folder is set for CDI hooks")
    path = _path(host.hook_dir, name, content)
    try:
        if not path.exists():
            _write(path, content, mode)
    except OSError as error:
        raise GpuyardError(f"{path} cannot be written: {error.strerror}") from None
    return str(path)


@cache
def _program(name: str) -> bytes:
    try:
        return (PROGRAMS / f"{name}-{platform.machine()}").read_bytes()
    except FileNotFoundError:
        raise GpuyardError(
            f"this gpuyard was built with no C compiler for {platform.machine()}, or with no static C library"
        ) from None


@lru_cache(maxsize=64)
def _path(folder: Path, name: str, content: bytes) -> Path:
    return folder / f"{name}-{hashlib.sha256(content).hexdigest()[:12]}"


def _write(path: Path, content: bytes, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        fresh = Path(scratch, path.name)
        with fresh.open("wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(file.fileno(), mode)
            # Without this, a power cut could leave an empty file, which would never be written again.
            os.fsync(file.fileno())
        fresh.replace(path)
