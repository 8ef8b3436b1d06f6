"""Simulates driver binding, IOMMU groups and VFIO: their sysfs files, and the kernel's answer to a write."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuyard.simulator.machine import SETTINGS_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.nvidia import persistence
from gpuyard.simulator.tree import File, Link, Tree, link, text

_DRIVERS = "sys/bus/pci/drivers"
_MISC_MAJOR = 10
# On a real host, the kernel chooses these numbers at run time.
_GROUP_MAJOR = 506
_DEVICE_MAJOR = 507
_IOMMUFD_MINOR = 121
_FIRST_PID = 4000


def tree(machine: SimulatedMachine, folders: dict[str, str]) -> Tree:
    """Return the files. `folders` has the sysfs folder of each device that is on the bus, by PCI address."""
    drivers = {*machine.vfio_drivers, *(driver for card in machine.cards for driver in card.takes[:1])}
    files: Tree = {f"{_DRIVERS}/{name}/{verb}": File(b"") for name in drivers for verb in ("bind", "unbind")}
    files[f"{SETTINGS_FOLDER}/README"] = text("What the simulated driver has been told to change.")
    if machine.vfio_drivers:
        files["sys/class/misc/vfio/dev"] = text(f"{_MISC_MAJOR}:196")
        files["sys/class/misc/iommu/dev"] = text(f"{_MISC_MAJOR}:{_IOMMUFD_MINOR}")
    pid = _FIRST_PID
    for card in (card for card in machine.cards if card.address in folders and card.takes):
        files |= _device_files(machine, card, folders[card.address])
        for name in card.open_in:
            pid += 1
            files |= {f"proc/{pid}/comm": text(name), f"proc/{pid}/fd/3": Link(_node(card))}
    return files


def requests(root: Path) -> Iterator[Path]:
    """Yield the `bind` and `unbind` files that have been written to."""
    for path in (root / _DRIVERS).glob("*/*bind"):
        with suppress(OSError):
            if path.stat().st_size:
                yield path


def answer(root: Path, machine: SimulatedMachine, path: Path, folders: dict[str, str]) -> None:
    """Bind or unbind the device whose address was written to `path`, as the kernel would."""
    address = path.read_text().strip()
    driver = path.parent.name
    path.write_text("")
    for card in machine.cards:
        if card.address == address and path.name == "unbind":
            if card.driver == driver and not card.open_in:
                card.driver = None
                persistence.forget_card(card)
        elif card.address == address and not card.driver and driver in card.takes:
            override = (root / folders[address] / "driver_override").read_text().strip()
            # VFIO has no table of IDs, so it takes only what is forced on it.
            if override == driver or (override in ("", "(null)") and "vfio" not in driver):
                card.driver = driver
                card.bindings += 1


def _device_files(machine: SimulatedMachine, card: SimulatedDevice, folder: str) -> Tree:
    group = _group(card)
    memory = 1 << (int(card.nvml.get("memory", 2**34)) - 1).bit_length()
    windows = ((0xF0 << 24, 2**24, 0x40200), (0x2 << 44, memory, 0x14220C))
    table = "\n".join(
        f"{start:#018x} {start + size - 1:#018x} {flags:#018x}" for start, size, flags in windows
    )
    files: Tree = {f"{folder}/driver_override": text("(null)"), f"{folder}/resource": text(table)}
    if machine.iommu:
        files |= link(f"{folder}/iommu_group", f"sys/kernel/iommu_groups/{group}")
        files |= link(f"sys/kernel/iommu_groups/{group}/devices/{card.address}", folder)
    if "vfio" in (card.driver or ""):
        files[f"sys/class/vfio/{group}/dev"] = text(f"{_GROUP_MAJOR}:{group}")
        files[f"{folder}/vfio-dev/vfio{group}/dev"] = text(f"{_DEVICE_MAJOR}:{group}")
    return files


def _group(card: SimulatedDevice) -> int:
    domain, bus, device, function = (int(part, 16) for part in card.address.replace(".", ":").split(":"))
    return (
        (domain << 16 | bus << 8 | device << 3 | function) if card.iommu_group is None else card.iommu_group
    )


def _node(card: SimulatedDevice) -> str:
    if "vfio" in (card.driver or ""):
        return f"/dev/vfio/{_group(card)}"
    return f"/dev/dri/card{card.drm}" if card.minor is None else f"/dev/nvidia{card.minor}"
