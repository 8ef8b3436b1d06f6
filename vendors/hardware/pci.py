"""Reads the PCI bus from sysfs. Discovery starts here, so that a GPU with no working driver is still seen."""

import os
import re
import struct
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.container_edits import DeviceNode
from gpuyard.domain.gpu import MIB, Unavailability, UnavailableReason
from gpuyard.domain.pci import Iommu, PciDevice, pci_address, pci_order
from gpuyard.vendors.hardware.host import Host, list_names, read_int, read_text

BY_PATH = "/dev/dri/by-path"

_DEVICES = "/sys/bus/pci/devices"
_DISPLAY_CLASSES = (0x03, 0x12)
_MEMORY_WINDOW = 0x200
_EXTENDED_CAPABILITIES = 0x100
_SERIAL_CAPABILITY = 0x0003


class Bus:
    """Finds one vendor's display and accelerator devices on the PCI bus."""

    def __init__(self, host: Host, vendor_id: int) -> None:
        self._host = host
        self._vendor_id = vendor_id
        # A server has hundreds of PCI functions, and rereading them all would be most of the agent's idle
        # CPU. So each is remembered by its address and inode. A function that is removed and added again gets
        # a new inode.
        self._ignored: set[tuple[str, int]] = set()
        self._found: dict[tuple[str, int], PciDevice] = {}

    def display_devices(self) -> list[PciDevice]:
        try:
            with os.scandir(self._host.path(_DEVICES)) as listing:
                entries = {(entry.name, entry.inode()) for entry in listing}
        except OSError:
            return []
        self._ignored &= entries
        known = self._found
        self._found = {}
        for address, inode in entries - self._ignored:
            device = known.get((address, inode))
            if device and device.binding == binding(self._host, address):
                self._found[address, inode] = device
                continue
            path = folder(self._host, address)
            vendor_id = read_int(path / "vendor", 16)
            class_code = _class_code(path)
            if vendor_id is None or class_code is None or pci_address(address) != address:
                continue
            if vendor_id == self._vendor_id and class_code >> 16 in _DISPLAY_CLASSES:
                self._found[address, inode] = self._read(address, class_code >> 8)
            else:
                self._ignored.add((address, inode))
        return sorted(self._found.values(), key=lambda device: pci_order(device.address))

    def _read(self, address: str, class_code: int) -> PciDevice:
        path = folder(self._host, address)
        root = re.search(r"(?:^|/)devices/(pci[0-9a-f]+:[0-9a-f]{2})/", _link(path))
        numa_node = read_int(path / "numa_node")
        return PciDevice(
            address=address,
            vendor_id=self._vendor_id,
            device_id=_device_id(path),
            subsystem_vendor_id=read_int(path / "subsystem_vendor", 16),
            subsystem_device_id=read_int(path / "subsystem_device", 16),
            class_code=class_code,
            root=root[1] if root else None,
            numa_node=numa_node if numa_node is not None and numa_node >= 0 else None,
            # Read the binding before the driver's name, so that a rebind in between shows as another change.
            binding=binding(self._host, address),
            driver=driver(self._host, address) or _from_uevent(path, r"DRIVER=([\w-]+)"),
            iommu=self._iommu(address),
        )

    def _iommu(self, address: str) -> Iommu | None:
        group = _link(folder(self._host, address) / "iommu_group").rpartition("/")[2]
        if not group.isdecimal():
            return None
        if any(is_display(self._host, peer) for peer in iommu_group_peers(self._host, address)):
            return None
        has_iommufd = self._host.path("/sys/class/misc/iommu").exists()
        return Iommu(int(group), has_iommufd, self._addressable_mib(address))

    def _addressable_mib(self, address: str) -> int | None:
        """Return the total size of the device's memory windows (BARs), rounded up to a power of two."""
        size = 0
        # Each of the first six lines has a window's start, end and flags.
        for line in (read_text(folder(self._host, address) / "resource") or "").splitlines()[:6]:
            match [int(number, 16) for number in re.findall("0x[0-9a-f]{16}", line)]:
                case [start, end, flags] if flags & _MEMORY_WINDOW:
                    size += end - start + 1
        mib = size // MIB
        return 1 << (mib - 1).bit_length() if mib > 0 else None


def folder(host: Host, address: str) -> Path:
    return host.path(f"{_DEVICES}/{address}")


def driver(host: Host, address: str) -> str | None:
    return _link(folder(host, address) / "driver").rpartition("/")[2] or None


def iommu_group_peers(host: Host, address: str) -> list[str]:
    """Return the addresses of the other devices in the device's IOMMU group."""
    return [peer for peer in list_names(folder(host, address) / "iommu_group/devices") if peer != address]


def is_display(host: Host, address: str) -> bool:
    return (read_int(folder(host, address) / "class", 16) or 0) >> 16 in _DISPLAY_CLASSES


def binding(host: Host, address: str) -> int | None:
    """Return a number that identifies the current binding of the device's driver.

    The kernel creates a new `driver` link at each bind, and does not reuse its inode number.
    """
    try:
        return host.path(f"{_DEVICES}/{address}/driver").lstat().st_ino
    except OSError:
        return None


def driver_problem(device: PciDevice, *drivers: str) -> Unavailability | None:
    """Return why the device is unavailable, unless one of `drivers` is bound to it."""
    if device.driver in drivers:
        return None
    bound = f"the {device.driver} driver is bound" if device.driver else "no kernel driver is bound"
    return Unavailability(UnavailableReason.NO_DRIVER, f"{bound}; it needs {' or '.join(drivers)}")


def drm_paths(host: Host, address: str) -> tuple[str, ...]:
    """Return the paths of the card and render nodes.

    Their numbers are unrelated to each other, and change on a reboot or a rebind.
    """
    names = list_names(host.path(f"{_DEVICES}/{address}/drm"))
    return tuple(f"/dev/dri/{name}" for name in names if re.fullmatch(r"(card|renderD)[0-9]+", name))


def drm_nodes(host: Host, address: str) -> tuple[DeviceNode, ...]:
    nodes = []
    for path in drm_paths(host, address):
        name = Path(path).name
        node = device_node(path, folder(host, address) / "drm" / name)
        by_path = f"{BY_PATH}/pci-{address}-{'card' if name.startswith('card') else 'render'}"
        nodes.append(node)
        # CDI cannot create links. A second node, unlike a mount of the host's link, opens for any user.
        if host.path(by_path).is_symlink():
            nodes.append(DeviceNode(by_path, node.major, node.minor))
    return tuple(nodes)


def device_node(path: str, sysfs: Path) -> DeviceNode:
    """Return the node at `path`, with the device number from the `dev` file in the folder `sysfs`."""
    match = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", read_text(sysfs / "dev") or "")
    if not match:
        raise GpuyardError(f"{path} is missing: {sysfs / 'dev'} gives no device number for it")
    return DeviceNode(path, int(match[1]), int(match[2]))


def device_serial(host: Host, address: str) -> str | None:
    """Return the PCIe Device Serial Number. Reading it wakes the GPU, and needs CAP_SYS_ADMIN."""
    try:
        with (folder(host, address) / "config").open("rb") as file:
            config = file.read(4096)
    except OSError:
        return None
    offset = _EXTENDED_CAPABILITIES
    seen: set[int] = set()
    while _EXTENDED_CAPABILITIES <= offset <= len(config) - 12 and offset not in seen:
        seen.add(offset)
        header, serial = struct.unpack_from("<IQ", config, offset)
        if header & 0xFFFF == _SERIAL_CAPABILITY:
            return None if is_placeholder(serial) else serial.to_bytes(8).hex("-")
        offset = header >> 20 & 0xFFC
    return None


def is_placeholder(number: int) -> bool:
    """Return whether each half of a 64-bit ID is all zeros or all ones, like an unprogrammed register."""
    # A serial in the EUI-64 form has FF-FF or FF-FE in its middle, even around an empty MAC address.
    empty_eui = number in (0x000000FFFF000000, 0x000000FFFE000000)
    return empty_eui or set(divmod(number, 2**32)) <= {0, 2**32 - 1}


def _class_code(path: Path) -> int | None:
    code = read_int(path / "class", 16)
    if code is None and (text := _from_uevent(path, "PCI_CLASS=([0-9a-f]{1,6})")):
        return int(text, 16)
    return code


def _device_id(path: Path) -> int | None:
    number = read_int(path / "device", 16)
    if number is None and (text := _from_uevent(path, "PCI_ID=[0-9a-f]{4}:([0-9a-f]{4})")):
        return int(text, 16)
    return number


def _from_uevent(path: Path, line: str) -> str | None:
    """Search the uevent file, which repeats facts that a copy of sysfs often lacks, such as the driver."""
    text = (read_text(path / "uevent") or "").removeprefix("\ufeff").lower()
    match = re.search(rf"^{line}\s*$", text, re.MULTILINE | re.IGNORECASE)
    return match[1] if match else None


def _link(path: Path) -> str:
    try:
        return str(path.readlink())
    except OSError:
        return ""
