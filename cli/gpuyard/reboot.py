"""`gpuyard reboot`: the process in the Job that asks a drained node to reboot."""

from pathlib import Path
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware.host import Host, read_text, resolve

_SYSTEMCTL = ("/usr/bin/systemctl", "/bin/systemctl", "/run/current-system/sw/bin/systemctl")
_TIMEOUT_SECONDS = 120


def reboot(
    host_root: Annotated[Path, typer.Option(help="Where the host's root is mounted.", metavar="FOLDER")],
    boot_id: Annotated[
        str, typer.Option(help="Do nothing unless the host is still in the boot with this ID.", metavar="ID")
    ],
) -> None:
    """Ask the host's systemd for an orderly reboot, once."""
    import os
    import subprocess

    root = host_root.resolve()
    present = read_text(Host(root).path("/proc/sys/kernel/random/boot_id"))
    if not present:
        raise GpuyardError(f"cannot read the boot ID under {root}, so the host was not asked to reboot")
    if present != boot_id:
        print(f"the host is in the boot {present}, so it has rebooted already")
        return
    program = next((path for path in _SYSTEMCTL if resolve(root, path)), None)
    if not program:
        raise GpuyardError("the host has no systemctl; reboot it yourself")
    os.chroot(root)
    os.chdir("/")
    try:
        ended = subprocess.run(
            [program, "reboot"], env={"PATH": os.defpath}, timeout=_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        ended = None
    # A systemctl that hangs or is killed may have started the shutdown, so only a refusal is an error.
    if ended and ended.returncode > 0:
        raise GpuyardError(f"`systemctl reboot` exited with {ended.returncode}")
    print("the host has been asked to reboot")
