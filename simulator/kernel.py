"""The files that the kernel shows for a machine: `sys/`, `proc/` and `dev/`."""

import struct
from collections.abc import Iterator
from itertools import product

from gpuyard.simulator import binding, infiniband, intel, pcie
from gpuyard.simulator.machine import INTEL, NVIDIA, SWITCH_ADDRESS, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.nvidia import persistence
from gpuyard.simulator.tree import CharacterDevice, File, Tree, link, text

_DRM_MAJOR = 226
_NVIDIA_MAJOR = 195
# On a real host, the kernel chooses these numbers at run time.
_CAPS_MAJOR = 508
_UVM_MAJOR = 509

# PCI devices that every server has, and that discovery must not take for GPUs.
_BOARD = (
    SimulatedDevice("0000:00:00.0", INTEL, 0x09A2, 0x0600, None, root="pci0000:00"),
    SimulatedDevice("0000:00:1c.0", 0x1A03, 0x2000, 0x0300, "ast", root="pci0000:00", drm=0),
)
_NVSWITCH = SimulatedDevice(SWITCH_ADDRESS, NVIDIA, 0x22A3, 0x0680, "nvidia-nvswitch", root="pci0000:00")


def tree(machine: SimulatedMachine) -> Tree:
    files: Tree = {
        "proc/sys/kernel/osrelease": text("6.12.0-simulated"),
        "proc/sys/kernel/random/boot_id": text(machine.boot_id),
        "etc/os-release": text('ID=ubuntu\nVERSION_ID="24.04"'),
        "sys/module/firmware_class/parameters/path": text(""),
        "proc/cpuinfo": text(
            f"processor\t: 0\nflags\t\t: fpu sse2{' hypervisor' if machine.virtual else ''}"
        ),
    }
    files |= infiniband.tree(machine)
    # A replayed host has only what its capture shows.
    neighbours = [] if machine.capture else list(_BOARD)
    if not machine.capture and any("switch_links" in card.nvml for card in machine.cards):
        neighbours.append(_NVSWITCH)
    present = folders(machine)
    for card in (*neighbours, *machine.cards):
        if card in neighbours or card.address in present:
            files |= _function(card)
        if "sriov_totalvfs" in card.sysfs and card.driver in ("i915", "xe") and "lost" not in card.faults:
            files |= _virtual_functions(
                card, [other for other in machine.cards if other.parent == card.address]
            )
    files |= binding.tree(machine, present) | persistence.tree(machine)
    if nouveau := [card for card in machine.cards if card.driver == "nouveau"]:
        files["sys/module/nouveau/refcnt"] = text(sum(len(card.open_in) for card in nouveau))
    if machine.product_name:
        files["sys/class/dmi/id/product_name"] = text(machine.product_name)
    if machine.product_uuid:
        files["sys/class/dmi/id/product_uuid"] = text(machine.product_uuid)
    majors = {"mem": 1, "drm": _DRM_MAJOR, "mei": intel.MEI_MAJOR}
    if any(card.driver == "nvidia" for card in machine.cards):
        majors |= {"nvidia": _NVIDIA_MAJOR, "nvidiactl": _NVIDIA_MAJOR, "nvidia-caps": _CAPS_MAJOR}
        if machine.uvm_loaded:
            majors["nvidia-uvm"] = _UVM_MAJOR
        files |= _nvidia_module(machine)
    lines = [f"{major:3} {name}\n" for name, major in sorted(majors.items(), key=lambda item: item[1])]
    files["proc/devices"] = text(f"Character devices:\n{''.join(lines)}\nBlock devices:\n259 blkext")
    return files


def folders(machine: SimulatedMachine) -> dict[str, str]:
    """Return the sysfs folder of each GPU that is on the PCI bus, by address."""
    # NVIDIA's driver keeps a lost GPU's sysfs entry; Intel's GPU is simply gone.
    present = (card for card in machine.cards if card.vendor_id != INTEL or "lost" not in card.faults)
    return {card.address: device_folder(card) for card in present}


def device_folder(card: SimulatedDevice) -> str:
    # A capture does not say which root a GPU is under, so its path must not either.
    return f"sys/devices/{card.root or 'platform/replay'}/{card.address}"


def _virtual_functions(card: SimulatedDevice, functions: list[SimulatedDevice]) -> Tree:
    files: Tree = {f"{device_folder(card)}/sriov_numvfs": text(len(functions))}
    for number, function in enumerate(functions):
        files |= link(f"{device_folder(card)}/virtfn{number}", device_folder(function))
        files |= link(f"{device_folder(function)}/physfn", device_folder(card))
    return files


def _mig_minors(machine: SimulatedMachine) -> Iterator[str]:
    yield from ("config 1", "monitor 2")
    for minor, instance in product((c.minor for c in machine.cards if "mig" in c.nvml), range(15)):
        first = 3 + 135 * (minor or 0) + 9 * instance
        yield f"gpu{minor}/gi{instance}/access {first}"
        yield from (
            f"gpu{minor}/gi{instance}/ci{compute}/access {first + 1 + compute}" for compute in range(8)
        )


def _function(card: SimulatedDevice) -> Tree:
    folder = device_folder(card)
    values: dict[str, object] = {
        "vendor": f"0x{card.vendor_id:04x}",
        "class": f"0x{card.class_code:04x}00",
        "numa_node": card.numa_node,
    }
    if card.device_id is not None:
        values["device"] = f"0x{card.device_id:04x}"
    if card.subsystem:
        values |= {
            "subsystem_vendor": f"0x{card.subsystem[0]:04x}",
            "subsystem_device": f"0x{card.subsystem[1]:04x}",
        }
    files: Tree = {f"{folder}/{name}": text(value) for name, value in values.items()}
    files[f"{folder}/config"] = File(_config_space(card))
    files |= pcie.tree(card, folder)
    files |= link(f"sys/bus/pci/devices/{card.address}", folder, card.insertions)
    if card.driver:
        files |= link(f"{folder}/driver", f"sys/bus/pci/drivers/{card.driver}", card.bindings)
        files |= link(f"sys/bus/pci/drivers/{card.driver}/{card.address}", folder)
    if card.driver in ("i915", "xe", "nvidia", "ast") or _is_on_other_vendors_driver(card):
        files |= {
            f"{folder}/{name.format(card=f'drm/card{card.drm}')}": text(v) for name, v in card.sysfs.items()
        }
        files |= _drm(card, folder)
    if card.driver in ("i915", "xe") and not (card.parent or card.recorded):
        files = intel.tree(card, folder) | files
    return files


def _is_on_other_vendors_driver(card: SimulatedDevice) -> bool:
    """A GPU of any other vendor gets its `sysfs` files and DRM nodes while its usual driver is bound."""
    return card.vendor_id not in (NVIDIA, INTEL) and card.driver in card.takes[:1]


def _config_space(card: SimulatedDevice) -> bytes:
    config = bytearray(4096)
    struct.pack_into("<HH6xH", config, 0, card.vendor_id, card.device_id or 0, card.class_code)
    if card.device_serial is not None:
        struct.pack_into("<I", config, 0x100, 0x0001 | 1 << 16 | 0x148 << 20)  # Error reporting comes first.
        struct.pack_into("<IQ", config, 0x148, 0x0003 | 1 << 16, card.device_serial)
    return bytes(config)


def _drm(card: SimulatedDevice, folder: str) -> Tree:
    if card.drm is None:
        return {}
    nodes = {"card": (f"card{card.drm}", card.drm)}
    if card.driver != "ast":
        nodes["render"] = f"renderD{127 + card.drm}", 127 + card.drm
    files: Tree = {}
    for kind, (name, minor) in nodes.items():
        files[f"{folder}/drm/{name}/dev"] = text(f"{_DRM_MAJOR}:{minor}")
        files[f"dev/dri/{name}"] = CharacterDevice(_DRM_MAJOR, minor, 0o660)
        files |= link(f"sys/class/drm/{name}", f"{folder}/drm/{name}")
        files |= link(f"dev/dri/by-path/pci-{card.address}-{kind}", f"dev/dri/{name}")
    return files


def _nvidia_module(machine: SimulatedMachine) -> Tree:
    files: Tree = {
        "sys/module/nvidia/refcnt": text(0),
        "sys/module/nvidia/version": text(machine.driver_version),
        "proc/driver/nvidia-caps/mig-minors": text("\n".join(_mig_minors(machine))),
        "proc/driver/nvidia/version": text(
            f"NVRM version: NVIDIA UNIX Kernel Module  {machine.driver_version}"
        ),
    }
    nodes = {"nvidiactl": (_NVIDIA_MAJOR, 255)}
    if machine.uvm_loaded:
        nodes |= {"nvidia-uvm": (_UVM_MAJOR, 0), "nvidia-uvm-tools": (_UVM_MAJOR, 1)}
    for card in machine.cards:
        if card.driver == "nvidia" and card.minor is not None:
            nodes[f"nvidia{card.minor}"] = _NVIDIA_MAJOR, card.minor
            facts = f"Model: \t\t {card.nvml.get('name', 'Unknown')}\nBus Location: \t {card.address}"
            files[f"proc/driver/nvidia/gpus/{card.address}/information"] = text(
                f"{facts}\nDevice Minor: \t {card.minor}"
            )
    # A driver container makes its nodes in its own root.
    dev = "run/nvidia/driver/dev" if machine.driver_root == "/run/nvidia/driver" else "dev"
    return files | {f"{dev}/{name}": CharacterDevice(*numbers) for name, numbers in nodes.items()}
