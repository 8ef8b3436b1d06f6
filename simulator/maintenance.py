"""What stand-ins for the vendors' images and tools can ask of a simulated host.

Each writes a line to `<name>.request`, and gets `ok` or a reason in `<name>.answer`.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from gpuyard.simulator import partitions
from gpuyard.simulator.machine import NVIDIA, SETTINGS_FOLDER, STATE_FOLDER, Machine

_LASTING = ("overheat", "remap", "miscompute", "stubborn")


def requests(root: Path) -> list[Path]:
    paths = (path for folder in (SETTINGS_FOLDER, "run/nvidia") for path in (root / folder).glob("*.request"))
    return [path for path in paths if path.read_bytes().endswith(b"\n")]


def answer(root: Path, machine: Machine, path: Path) -> str:
    words = path.read_text().split()
    path.unlink()
    match words:
        case ["load", version]:
            return _load(root, machine, version)
        case ["reset", address]:
            return _reset(root, machine, address)
        case ["flash", device_id, version]:
            cards = [card for card in machine.cards if card.device_id == int(device_id, 16)]
            for card in cards:
                mei = f"{card.driver}.mei-gscfi.{int(card.address[-7:-5], 16) << 8}/mei/mei{card.drm}"
                card.sysfs[f"{mei}/fw_ver"], card.bindings = f"0:{version}", card.bindings + 1
            return "ok" if cards else "no such card"
    return "not understood"


def _load(root: Path, machine: Machine, version: str) -> str:
    """A driver container's start. `none` only unloads."""
    cards = [card for card in machine.cards if card.vendor_id == NVIDIA and card.driver in ("nvidia", None)]
    if _has_sessions(root) or any(card.open_in for card in cards):
        return "the module nvidia is in use"
    machine.driver_root = None if version == "none" else "/run/nvidia/driver"
    machine.driver_version = machine.nvml["driver_version"] = version
    for card in cards:
        card.driver, card.bindings = "nvidia" if machine.driver_root else None, card.bindings + 1
    return "ok"


def _reset(root: Path, machine: Machine, address: str) -> str:
    """With the fault `stubborn`, it seems to work and does nothing."""
    for card in (card for card in machine.cards if card.address == address):
        if card.open_in or (card.vendor_id == NVIDIA and _has_sessions(root)):
            return "the GPU is in use by another process"
        if "stubborn" not in card.faults:
            card.faults = [fault for fault in card.faults if fault in _LASTING]
            card.bindings += card.vendor_id != NVIDIA
            partitions.reset_mig(root, card)
        return "ok"
    return "no such card"


def _has_sessions(root: Path) -> bool:
    """NVML has a shared lock on this folder while it is open."""
    with suppress(FileNotFoundError):
        descriptor = os.open(root / STATE_FOLDER / "nvml", os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
    return False
