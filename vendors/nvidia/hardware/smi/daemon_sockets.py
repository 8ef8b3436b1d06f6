"""Finds the sockets of NVIDIA's daemons. NVML looks for each at one fixed path under /var/run."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from gpuyard.vendors.hardware.host import list_names, read_text, resolve
from gpuyard.vendors.nvidia.hardware.driver.installation import Driver

PERSISTENCE_DAEMON = "nvidia-persistenced"
# An A100 behind NVSwitches can be reset only with the fabric manager's help.
FABRIC_MANAGER = "nvidia-fabricmanager"

_NAME_LENGTH = 15  # The kernel keeps no more of a process's name.
_CAP_SYS_ADMIN = 1 << 21
_ALL_USERS = ["0", "0", "4294967295"]


def socket_folders(driver: Driver) -> dict[str, Path]:
    """Return the folder of each running daemon's socket, as this process sees it. This blocks."""
    roots = driver.root, driver.host.root
    found = {
        PERSISTENCE_DAEMON: _folder(
            PERSISTENCE_DAEMON, chain(roots, _daemon_roots(driver.host.path("/proc")))
        ),
        FABRIC_MANAGER: _folder(FABRIC_MANAGER, roots),
    }
    return {daemon: folder for daemon, folder in found.items() if folder}


def _folder(daemon: str, roots: Iterable[Path]) -> Path | None:
    sockets = (resolve(root, f"{run}/{daemon}/socket") for root in roots for run in ("/var/run", "/run"))
    return next((socket.parent for socket in sockets if socket), None)


def _daemon_roots(proc: Path) -> Iterator[Path]:
    """Yield the root of each persistence daemon. On GKE it runs in a pod, which may alone have its socket."""
    for process in (proc / name for name in list_names(proc) if name.isdecimal()):
        if read_text(process / "comm") == PERSISTENCE_DAEMON[:_NAME_LENGTH] and _is_privileged(process):
            yield process / "root"


def _is_privileged(process: Path) -> bool:
    """Return whether a process is privileged on the host.

    Any pod can give a process the daemon's name, and nvidia-smi must not talk to such a process.
    """
    effective = re.search(r"^CapEff:\s*([0-9a-f]+)$", read_text(process / "status") or "", re.MULTILINE)
    has_all_users = (read_text(process / "uid_map") or "").split() == _ALL_USERS
    return bool(effective and int(effective[1], 16) & _CAP_SYS_ADMIN) and has_all_users
