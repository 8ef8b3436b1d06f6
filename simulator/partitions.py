"""The state that a simulated driver or kernel changes by itself: MIG instances and virtual functions."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from gpuyard.simulator.machine import SETTINGS_FOLDER, SimulatedDevice, SimulatedMachine

_HOPPER = 9
_MAX_COMPUTE_INSTANCES = 8


def read_mig(root: Path, address: str) -> dict[str, str]:
    """Return a GPU's MIG state. nvml_mig.c describes the keys."""
    path = _mig_file(root, address)
    lines = path.read_text().splitlines() if path.exists() else []
    return dict(line.split("=", 1) for line in lines if line)


def write_mig(root: Path, address: str, instances: Sequence[tuple[int, int, Sequence[int]]]) -> None:
    """Create MIG instances as an administrator would.

    Each instance is a profile ID, a start, and the slices of each of its compute instances.
    """
    values = {"mig": "1", "mig_pending": "1"}
    for number, (profile_id, start, computes) in enumerate(instances, 1):
        values[f"gi.{number}"] = f"{profile_id} {start}"
        first = number * _MAX_COMPUTE_INSTANCES
        values |= {f"ci.{n}": f"{slices} {n}" for n, slices in enumerate(computes, first)}
    _write(_mig_file(root, address), values)


def reset_mig(root: Path, card: SimulatedDevice) -> None:
    """Apply a reset, which no instance survives.

    Before Hopper the mode survives, and a pending one applies.
    """
    path = _mig_file(root, card.address)
    if path.exists():
        mode = read_mig(root, card.address).get("mig_pending")
        kept = mode and int(card.nvml.get("architecture", 0)) < _HOPPER
        _write(path, {"mig": mode, "mig_pending": mode} if mode and kept else {})


def forget_mig(root: Path, address: str) -> None:
    """Drop a slot's MIG state, as its card has been taken out."""
    _mig_file(root, address).unlink(missing_ok=True)


def set_functions(machine: SimulatedMachine, card: SimulatedDevice, count: int) -> None:
    machine.cards = [other for other in machine.cards if other.parent != card.address]
    first = max((other.drm or 0 for other in machine.cards), default=0) + 1
    for number in range(1, count + 1):
        function = deepcopy(card)
        function.address = f"{card.address[:-4]}{number // 8:02x}.{number % 8}"
        function.parent = card.address
        function.drm = first + number - 1
        function.sysfs = {}
        function.device_serial = None
        function.open_in = []
        function.defects = []
        function.iommu_group = None
        function.bindings = card.bindings + count
        machine.cards.append(function)


def _mig_file(root: Path, address: str) -> Path:
    return root / SETTINGS_FOLDER / f"{address}.mig"


def _write(path: Path, values: dict[str, str]) -> None:
    fresh = path.with_name(f".{path.name}.new")
    fresh.write_text("".join(f"\n{key}={value}" for key, value in values.items()) + "\n")
    fresh.replace(path)
