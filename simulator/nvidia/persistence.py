"""Simulates persistence mode, as `nvidia-persistenced` keeps it and as the kernel driver does."""

from pathlib import PurePosixPath

from gpuyard.simulator.machine import STATE_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.tree import Socket, Tree, link, text

DAEMON = "nvidia-persiste"
"""The daemon's process name, of which the kernel keeps 15 characters."""
PRIVATE_ROOT = "/run/containerd/persistenced/rootfs"
"""The root of a container that runs only the daemon, and shares its socket with nobody."""

_PID = 900


def start_daemon(machine: SimulatedMachine, root: str | None = None) -> None:
    """Start the daemon, which opens every NVIDIA GPU. Its root is the driver's, unless another is given."""
    machine.persistence_daemon_root = root or machine.driver_root
    for card in (card for card in machine.cards if card.driver == "nvidia"):
        card.known_to_persistence_daemon = True
        card.open_in = [*_other_processes(card), DAEMON]


def stop_daemon(machine: SimulatedMachine) -> None:
    machine.persistence_daemon_root = None
    for card in machine.cards:
        card.open_in = _other_processes(card)
        card.known_to_persistence_daemon = False


def set_mode(card: SimulatedDevice, *, enabled: bool, through_daemon: bool) -> str:
    """Set the mode.

    Without the daemon's socket, NVML changes only the legacy setting, and reports success.
    """
    if not (through_daemon and enabled):
        card.legacy_persistence = enabled
    if through_daemon:
        if enabled and not card.known_to_persistence_daemon:
            return f"Unable to set persistence mode for GPU {card.address}: Unknown Error"
        card.open_in = [*_other_processes(card), DAEMON] if enabled else _other_processes(card)
    return "ok"


def forget_card(card: SimulatedDevice) -> None:
    """Note that the GPU was unbound. The daemon has no hot-plug support, so it cannot open the GPU again."""
    card.legacy_persistence = card.known_to_persistence_daemon = False


def socket_path(machine: SimulatedMachine) -> str | None:
    """Return the path of the daemon's socket, relative to the host's root."""
    root = machine.persistence_daemon_root
    if root is None:
        return None
    # A minimal image has no link from /var/run to /run.
    folder = "var/run" if root == PRIVATE_ROOT else "run"
    return str(PurePosixPath(root.strip("/"), folder, "nvidia-persistenced/socket"))


def tree(machine: SimulatedMachine) -> Tree:
    lines = [
        f"{name} {'daemon' if DAEMON in card.open_in else 'legacy'}"
        for card in machine.cards
        if DAEMON in card.open_in or card.legacy_persistence
        for name in (card.address, card.nvml.get("uuid"))
    ]
    files: Tree = {f"{STATE_FOLDER}/persistence": text("\n".join(lines))}
    if socket := socket_path(machine):
        files |= {socket: Socket(), f"proc/{_PID}/comm": text(DAEMON)}
        files[f"proc/{_PID}/status"] = text(f"Name:\t{DAEMON}\nCapEff:\t000001ffffffffff")
        files[f"proc/{_PID}/uid_map"] = text(f"{0:10} {0:10} {2**32 - 1:10}")
        files |= link(f"proc/{_PID}/root", (machine.persistence_daemon_root or "").strip("/"))
    return files


def _other_processes(card: SimulatedDevice) -> list[str]:
    return [name for name in card.open_in if name != DAEMON]
