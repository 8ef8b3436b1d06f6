"""Unpacks Debian packages into a folder, with a private apt state, so that the host is not changed."""

import platform
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from e2e.sandbox.commands import run
from gpuyard.api.errors import GpuyardError

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unpack(
    packages: Sequence[str], folder: Path, *, with_dependencies: bool = False, suite: str | None = None
) -> None:
    """Download `packages` and unpack them into `folder`.

    If `suite` names a Debian release, they come from that one, including its non-free components.
    """
    if not shutil.which("apt-get"):
        raise GpuyardError("the sandbox gets containerd and etcd with apt-get: use Debian 12 or later")
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        state = Path(name)
        for part in ("lists/partial", "archives/partial", "none"):
            (state / part).mkdir(parents=True)
        (state / "status").touch()
        options = {"Dir::State": state, "Dir::State::status": state / "status", "Dir::Cache": state}
        if source := _source(suite):
            (state / "sources.list").write_text(source)
            options |= {
                "Dir::Etc::sourcelist": state / "sources.list",
                "Dir::Etc::sourceparts": state / "none",
            }
        apt = [
            "apt-get",
            "-qy",
            "-oDebug::NoLocking=1",
            *(f"-o{key}={value}" for key, value in options.items()),
        ]
        fetch = (
            ("install", "--download-only", "--no-install-recommends") if with_dependencies else ("download",)
        )
        run(*apt, "update")
        run(*apt, *fetch, *packages, cwd=state / "archives")
        for package in state.glob("archives/*.deb"):
            run("dpkg", "-x", package, folder)


def _source(suite: str | None) -> str | None:
    """Return a line for sources.list on this machine's own mirror, or None to use the machine's sources."""
    installed = platform.freedesktop_os_release().get("VERSION_CODENAME")
    if not suite and installed != "bookworm":
        return None
    targets = run(
        "apt-get", "indextargets", "--no-release-info", "--format=$(RELEASE) $(COMPONENT) $(REPO_URI)"
    )
    mirrors = [line.split()[-1] for line in targets.splitlines() if line.startswith(f"{installed} main ")]
    if not mirrors:
        raise GpuyardError("apt has no source for Debian's main archive")
    mirror = next((mirror for mirror in mirrors if "debian" in mirror), mirrors[0])
    # Debian 12's containerd has no CDI support, but Debian 13's binary runs on Debian 12.
    components = f"{suite} main contrib non-free" if suite else "trixie main"
    return f"deb [signed-by={_KEYRING}] {mirror} {components}\n"
