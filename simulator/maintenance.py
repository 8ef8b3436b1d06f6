"""Answers what the stand-ins for the vendors' images and tools ask of a simulated host.

A stand-in writes a line to `<name>.request`, and gets `ok` or a reason in `<name>.answer`.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from gpuyard.simulator import partitions
from gpuyard.simulator.compiler import compile_c
from gpuyard.simulator.faults import lifecycle
from gpuyard.simulator.machine import NVIDIA, SETTINGS_FOLDER, STATE_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.nvidia import persistence
from gpuyard.simulator.tree import File, Tree

_REQUEST_FOLDERS = (SETTINGS_FOLDER, "run/nvidia", f"run/nvidia/driver/{SETTINGS_FOLDER}")


def tree(machine: SimulatedMachine) -> Tree:
    if machine.reboot_requests is None:
        return {}
    return {"usr/bin/systemctl": File(compile_c("systemctl.c", "-static"), 0o755)}


def requests(root: Path) -> list[Path]:
    paths = (path for folder in _REQUEST_FOLDERS for path in (root / folder).glob("*.request"))
    return [path for path in paths if path.read_bytes().endswith(b"\n")]


def answer(root: Path, machine: SimulatedMachine, path: Path) -> str:
    words = path.read_text().split()
    path.unlink()
    match words:
        case ["load", version]:
            return _load(root, machine, version)
        case ["unload", "nouveau"]:
            return _unload_nouveau(machine)
        case ["modprobe", module]:
            return _modprobe(machine, module)
        case ["reset", names]:
            return _reset(root, machine, names.split(","))
        case ["systemctl", "reboot"]:
            machine.reboot_requests = (machine.reboot_requests or 0) + 1
            return "ok"
        case ["persistence", name, mode, way] if card := _card(machine, name):
            return persistence.set_mode(card, enabled=mode == "1", through_daemon=way == "daemon")
        case ["flash", device_id, version]:
            cards = [card for card in machine.cards if card.device_id == int(device_id, 16)]
            for card in cards:
                mei = f"{card.driver}.mei-gscfi.{int(card.address[-7:-5], 16) << 8}/mei/mei{card.drm}"
                card.sysfs[f"{mei}/fw_ver"] = f"0:{version}"
                card.bindings += 1
            return "ok" if cards else "no such card"
    return "not understood"


def _load(root: Path, machine: SimulatedMachine, version: str) -> str:
    """Replace the kernel module, as a driver container does when it starts.

    The version `none` only unloads.
    """
    cards = [card for card in machine.cards if card.vendor_id == NVIDIA and card.driver in ("nvidia", None)]
    if not cards and version != "none":  # The module refuses to load when other drivers have every GPU.
        return "could not insert 'nvidia': No such device"
    # A driver container stops the persistence daemon before it unloads the module.
    if _has_sessions(root) or any(set(card.open_in) - {persistence.DAEMON} for card in cards):
        return "the module nvidia is in use"
    persistence.stop_daemon(machine)
    machine.driver_root = None if version == "none" else "/run/nvidia/driver"
    machine.driver_version = machine.nvml["driver_version"] = version
    for card in cards:
        card.driver = "nvidia" if machine.driver_root else None
        card.bindings += 1
    if machine.driver_root:
        persistence.start_daemon(machine)
    return "ok"


def _unload_nouveau(machine: SimulatedMachine) -> str:
    cards = [card for card in machine.cards if card.driver == "nouveau"]
    if any(card.open_in for card in cards):
        return "Module nouveau is in use"
    for card in cards:
        card.driver = None
    return "ok"


def _modprobe(machine: SimulatedMachine, module: str) -> str:
    machine.modprobe_runs += 1
    if module not in (machine.installed_modules or ()):
        return f"modprobe: FATAL: Module {module} not found"
    if module == "nvidia-uvm":
        machine.uvm_loaded = True
    return "ok"


def _reset(root: Path, machine: SimulatedMachine, names: list[str]) -> str:
    """Reset all of the GPUs or none. A GPU with the fault `stubborn` reports success and is not reset."""
    cards = [card for name in names if (card := _card(machine, name))]
    if len(cards) < len(names):
        return "no such card"
    for card in cards:
        if "init-failed" in card.faults:
            return "No devices were found"
        if "lost" in card.faults:
            return f"Unable to determine the device handle for GPU {card.address}: GPU is lost"
        if card.open_in or card.legacy_persistence or (card.vendor_id == NVIDIA and _has_sessions(root)):
            return f"GPU {card.address}: In use by another client"
    for card in (card for card in cards if "stubborn" not in card.faults):
        lifecycle.after_reset(machine, card)
        if card.vendor_id != NVIDIA:
            card.bindings += 1
        partitions.reset_mig(root, card)
    return "ok"


def _card(machine: SimulatedMachine, name: str) -> SimulatedDevice | None:
    return next((card for card in machine.cards if name in (card.address, card.nvml.get("uuid"))), None)


def _has_sessions(root: Path) -> bool:
    """Return whether any process has NVML open. The library holds a shared lock on this folder."""
    with suppress(FileNotFoundError):
        descriptor = os.open(root / STATE_FOLDER / "nvml", os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
    return False
