"""Builds gpuyard's image from the Dockerfile with buildah, from a base and wheels fetched beforehand."""

import hashlib
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from e2e.sandbox import apt, commands, programs
from e2e.sandbox.cluster import remove
from e2e.sandbox.processes import IsolatedProcessSpace, ProcessSpace
from e2e.sandbox.programs import CONDA, DEBIAN, PROJECT
from gpuyard.kubeletplugin.storage.atomic import locked

IMAGE = "gpuyard:0.1.0"

BASE = PROJECT / "build/programs/image-base"
"""The root folder of a small Debian with Python."""
COMPILER = PROJECT / "build/programs/image-compiler"
"""The root folder of a small Debian with Python and gcc."""

_WHEELS = PROJECT / "build/programs/image-wheels"
_BUILT = PROJECT / "build/image"
_BASE_PACKAGES = ("python3-venv", "dash", "coreutils", "libc-bin", "libstdc++6", "libudev1", "base-files")
_REQUIREMENTS = PROJECT / "requirements.txt"


def archive() -> Path:
    """Return an archive of IMAGE, which is rebuilt if the source has changed.

    Building needs root. Several suites may call this at once.
    """
    programs.install()
    with locked(_BUILT.with_suffix(".lock"), 900):
        return _build_if_changed()


def unpack_bases() -> None:
    with locked(BASE.with_suffix(".lock"), 900):
        for folder, packages in ((BASE, _BASE_PACKAGES), (COMPILER, (*_BASE_PACKAGES, "gcc", "libc6-dev"))):
            programs.install_once(folder, packages, partial(_unpack_base, folder, packages))


def _build_if_changed() -> Path:
    unpack_bases()
    programs.install_once(
        _WHEELS, (f"the image's wheels for Python {python()} ({_digest(_REQUIREMENTS)})",), _download_wheels
    )
    allowed = [
        PROJECT / name[1:] for name in (PROJECT / ".dockerignore").read_text().split() if name[0] == "!"
    ]
    source = [
        path for top in allowed for path in (top, *sorted(top.rglob("*"))) if "__pycache__" not in path.parts
    ]
    programs.install_once(
        _BUILT,
        (f"{IMAGE} from the Dockerfile ({_digest(PROJECT / 'Dockerfile', *source)})",),
        _build_isolated,
    )
    return _BUILT / "image.tar"


def _digest(*paths: Path) -> str:
    contents = (bytes(path.relative_to(PROJECT)) + path.read_bytes() for path in paths if path.is_file())
    return hashlib.sha256(b"".join(contents)).hexdigest()[:8]


def _build_isolated() -> None:
    """Build in namespaces of its own, so that the build has no network and its mounts end with it."""
    folder = Path(tempfile.mkdtemp(prefix="gpuyard-", dir="/tmp"))
    try:
        _build(IsolatedProcessSpace(folder))
    finally:
        remove(folder)


def _build(space: ProcessSpace) -> None:
    folder = space.folder / "buildah"
    folder.mkdir()
    (folder / "Base").write_text("FROM scratch\nCOPY . /\nRUN /sbin/ldconfig\n")
    environment = ("env", f"TMPDIR={folder}", f"CONTAINERS_HELPER_BINARY_DIR={DEBIAN}/usr/lib/podman")
    storage = (f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=overlay")
    buildah = (*environment, "buildah", *storage)
    policy = f"--signature-policy={CONDA}/etc/containers/policy.json"
    # buildah's default limits are higher than a root with restricted capabilities may set.
    limits = ("--ulimit=nproc=1024:1024", "--ulimit=nofile=1024:1024")
    bud = (*buildah, "build", policy, *limits, "--isolation=chroot", "--pull=never")
    space.run(*bud, f"--file={folder}/Base", "--tag=base", BASE)
    space.run(*bud, f"--file={folder}/Base", "--tag=compiler", COMPILER)
    arguments = ("BASE_IMAGE=base", "BUILD_IMAGE=compiler", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels")
    flags = (f"--volume={_WHEELS}:/wheels:ro", *(f"--build-arg={argument}" for argument in arguments))
    space.run(*bud, *flags, "--tag=product", PROJECT)
    space.run(*buildah, "push", policy, "product", f"docker-archive:{_BUILT}/image.tar:{IMAGE}")


def _unpack_base(folder: Path, packages: Sequence[str]) -> None:
    apt.unpack(packages, folder, with_dependencies=True)
    # The packages' install scripts are not run. We need only two of their effects: this bundle, and ldconfig.
    authorities = sorted(folder.glob("usr/share/ca-certificates/*/*.crt"))
    (folder / "etc/ssl/certs/ca-certificates.crt").write_bytes(b"".join(map(Path.read_bytes, authorities)))


def python() -> str:
    """Return the version of the image's Python, such as 3.11."""
    return (BASE / "usr/bin/python3").readlink().name.removeprefix("python")


def _download_wheels() -> None:
    pip = (sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:")
    for wanted in (f"--requirement={_REQUIREMENTS}", "setuptools"):
        commands.run(*pip, f"--python-version={python()}", f"--dest={_WHEELS}", wanted)
