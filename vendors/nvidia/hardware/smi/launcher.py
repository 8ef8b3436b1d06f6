"""Gives one of the host's programs the view of the file system that it needs, and then executes it.

It runs as a script in a process of its own, since `chroot` and `unshare` are not safe between the `fork`
and the `exec` of a process with threads. It imports only the standard library, to start quickly.
"""

import ctypes
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

RUN = Path("/var/run")

_CLONE_NEWNS = 0x20000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000


def command(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    *,
    root: Path | None = None,
    run_folders: Mapping[str, Path | None] | None = None,
) -> list[str]:
    """Return the command line that runs `arguments` through this script.

    `root` is a folder to chroot into. `run_folders` maps names in /var/run to the folders that are to appear
    there; None hides the name.
    """
    request = {"arguments": arguments, "environment": environment, "root": root, "run_folders": run_folders}
    return [sys.executable, "-I", "-S", __file__, json.dumps(request, default=str)]


def _replace_run_folders(folders: Mapping[str, str | None]) -> None:
    """Cover /run with a tmpfs, for this process alone, because the container's own is read-only."""
    libc = ctypes.CDLL(None, use_errno=True)
    run = RUN.resolve()

    def check(result: int, call: str) -> None:
        if result:
            raise OSError(f"{call} failed ({os.strerror(ctypes.get_errno())}); it needs to be privileged")

    def mount(source: Path | str, target: Path, flags: int, kind: bytes | None = None) -> None:
        check(libc.mount(os.fsencode(source), bytes(target), kind, ctypes.c_ulong(flags), None), "mount")

    check(libc.unshare(_CLONE_NEWNS), "unshare")
    mount("none", Path("/"), _MS_REC | _MS_SLAVE)
    covered = Path(f"/proc/self/fd/{os.open(run, os.O_PATH)}")
    mount("tmpfs", run, 0, b"tmpfs")
    # The driver itself, or the whole of the host, may be somewhere under /run.
    for entry in (entry for entry in covered.iterdir() if entry.name not in folders):
        if entry.is_symlink():
            (run / entry.name).symlink_to(entry.readlink())
        elif entry.is_dir():
            (run / entry.name).mkdir()
            mount(entry, run / entry.name, _MS_BIND | _MS_REC)
    # A link, unlike a bind mount, can lead through /proc into another container.
    for name, folder in folders.items():
        if folder:
            (run / name).symlink_to(folder)


def main() -> None:
    request = json.loads(sys.argv[1])
    program = request["arguments"][0]
    try:
        if request["run_folders"]:
            _replace_run_folders(request["run_folders"])
        if request["root"]:
            os.chroot(request["root"])
            os.chdir("/")
        os.execve(program, request["arguments"], request["environment"])
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror or error}")


if __name__ == "__main__":
    main()
