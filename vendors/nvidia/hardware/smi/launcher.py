"""Gives one of the host's programs the view of the file system that it needs, and then becomes it.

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
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000


def command(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    *,
    root: Path | None = None,
    run_folders: Mapping[str, Path | None] | None = None,
) -> list[str]:
    """`run_folders` says which folder each of those names in /var/run is to be. None hides the name."""
    order = {"arguments": arguments, "environment": environment, "root": root, "run_folders": run_folders}
    return [sys.executable, "-I", "-S", __file__, json.dumps(order, default=str)]


def _replace_run_folders(folders: Mapping[str, str | None]) -> None:
    """The container's own /run is read-only, so it is covered, for this process alone."""
    libc, run = ctypes.CDLL(None, use_errno=True), RUN.resolve()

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
    order = json.loads(sys.argv[1])
    program = order["arguments"][0]
    try:
        if order["run_folders"]:
            _replace_run_folders(order["run_folders"])
        if order["root"]:
            os.chroot(order["root"])
            os.chdir("/")
        os.execve(program, order["arguments"], order["environment"])
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror or error}")


if __name__ == "__main__":
    main()
