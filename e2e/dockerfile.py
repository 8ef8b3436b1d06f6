"""Builds the project's own image with buildah, from a base and wheels that were fetched beforehand."""

import hashlib
import sys
from pathlib import Path

from e2e import apt, commands, programs
from e2e.programs import CONDA, DEBIAN, PROJECT
from e2e.space import Space

IMAGE = "gpuyard:0.1.0"

_BASE = PROJECT / "build/programs/image-base"
_WHEELS = PROJECT / "build/programs/image-wheels"
_BASE_PACKAGES = ("python3-venv", "dash", "libc-bin", "libstdc++6", "libudev1", "base-files")
_REQUIREMENTS = PROJECT / "requirements.txt"


def install() -> None:
    programs.once(_BASE, _BASE_PACKAGES, _unpack_base)
    lock = hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:8]
    programs.once(_WHEELS, (f"the image's wheels for Python {_python()} ({lock})",), _download_wheels)


def build(space: Space) -> Path:
    """Returns an archive of IMAGE. It needs root, and no network."""
    folder = space.folder / "buildah"
    folder.mkdir()
    (folder / "Base").write_text("FROM scratch\nCOPY . /\nRUN /sbin/ldconfig\n")
    environment = ("env", f"TMPDIR={folder}", f"CONTAINERS_HELPER_BINARY_DIR={DEBIAN}/usr/lib/podman")
    storage = (f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=overlay")
    buildah = (*environment, "buildah", *storage)
    policy = f"--signature-policy={CONDA}/etc/containers/policy.json"
    # Its own limits are higher than a restricted root may set.
    limits = ("--ulimit=nproc=1024:1024", "--ulimit=nofile=1024:1024")
    bud = (*buildah, "build", policy, *limits, "--isolation=chroot", "--pull=never")
    space.run(*bud, f"--file={folder}/Base", "--tag=base", _BASE)
    arguments = ("BASE_IMAGE=base", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels")
    flags = (f"--volume={_WHEELS}:/wheels:ro", *(f"--build-arg={argument}" for argument in arguments))
    space.run(*bud, *flags, "--tag=product", PROJECT)
    space.run(*buildah, "push", policy, "product", f"docker-archive:{folder}/image.tar:{IMAGE}")
    return folder / "image.tar"


def _unpack_base() -> None:
    apt.unpack(_BASE_PACKAGES, _BASE, with_dependencies=True)
    # No package's script is run. This and `ldconfig` are all that we miss of them.
    authorities = sorted(_BASE.glob("usr/share/ca-certificates/*/*.crt"))
    (_BASE / "etc/ssl/certs/ca-certificates.crt").write_bytes(b"".join(map(Path.read_bytes, authorities)))


def _python() -> str:
    return (_BASE / "usr/bin/python3").readlink().name.removeprefix("python")


def _download_wheels() -> None:
    pip = (sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:")
    for wanted in (f"--requirement={_REQUIREMENTS}", "setuptools"):
        commands.run(*pip, f"--python-version={_python()}", f"--dest={_WHEELS}", wanted)
