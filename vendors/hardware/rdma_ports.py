"""Finds the InfiniBand and RoCE ports next to each GPU, and reads them from sysfs.

Many of these files are calls into a NIC's firmware, so a read can be slow or can hang.
"""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from gpuyard.domain.links import RdmaPort, RdmaReading
from gpuyard.domain.pci import pci_address
from gpuyard.vendors.hardware import pcie
from gpuyard.vendors.hardware.host import Host, list_names, read_int, read_text

_COUNTERS = {
    "counters": (
        *("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors", "port_xmit_discards"),
        *("excessive_buffer_overrun_errors", "local_link_integrity_errors"),
    ),
    "hw_counters": ("local_ack_timeout_err", "rnr_nak_retry_err"),
}
_MAX_PORTS_OF_A_GPU = 16
# A default route may lead through a bridge, a VLAN and a bond before it reaches a NIC.
_MAX_STACKED_INTERFACES = 4
_DEFAULT_ROUTES = {
    "route": re.compile(r"^(\S+)\s+0{8}\s(?:\s*\S+){5}\s+0{8}\s", re.MULTILINE),
    "ipv6_route": re.compile(r"^0{32} 00 .* (\S+)$", re.MULTILINE),
}


@dataclass(frozen=True)
class _Candidate:
    """A port of a physical NIC."""

    folder: Path
    route: Sequence[str]
    is_infiniband: bool


def read_ports(host: Host, routes: Mapping[str, Sequence[str]]) -> dict[str, RdmaReading]:
    """Return the ports next to each GPU, given each GPU's `pcie.route`. Both are by PCI address."""
    began = time.monotonic()
    candidates = list(_candidates(host))
    nearest = {address: _nearest(route, candidates) for address, route in routes.items()}
    ports = {port: _read(port) for port in set().union(*nearest.values())}
    # Where the GPUs use InfiniBand, an Ethernet port is there for storage or management.
    if any(port.is_infiniband and reading and reading.active for port, reading in ports.items()):
        ports = {port: reading for port, reading in ports.items() if port.is_infiniband}
    on_bus = frozenset(list_names(host.path("/sys/bus/pci/devices")))
    return {
        address: RdmaReading(began, tuple(filter(None, map(ports.get, near))), on_bus)
        for address, near in nearest.items()
    }


def _candidates(host: Host) -> Iterator[_Candidate]:
    devices = host.path("/sys/class/infiniband")
    management: set[str] | None = None
    for name in list_names(devices):
        nic = devices / name / "device"
        if (nic / "physfn").is_symlink():
            continue
        route = pcie.route(nic)
        if not (route and pci_address(route[-1])):  # Software devices and subfunctions have no address.
            continue
        for number in filter(str.isdecimal, list_names(devices / name / "ports")):
            folder = devices / name / "ports" / number
            is_infiniband = read_text(folder / "link_layer") == "InfiniBand"
            if not is_infiniband:
                management = _management_interfaces(host) if management is None else management
                if management.intersection(list_names(nic / "net")):
                    continue
            yield _Candidate(folder, route, is_infiniband)


def _management_interfaces(host: Host) -> set[str]:
    """Return the network interfaces that carry the host's default route."""
    interfaces = {
        name
        for table, pattern in _DEFAULT_ROUTES.items()
        for name in pattern.findall(read_text(host.path(f"/proc/1/net/{table}")) or "")
    }
    for _ in range(_MAX_STACKED_INTERFACES):
        entries = [entry for name in interfaces for entry in list_names(host.path("/sys/class/net") / name)]
        lower = {entry.removeprefix("lower_") for entry in entries if entry.startswith("lower_")}
        if lower <= interfaces:
            break
        interfaces |= lower
    return interfaces


def _nearest(gpu: Sequence[str], candidates: Sequence[_Candidate]) -> list[_Candidate]:
    """Return the ports that share the most bridges with the GPU.

    An Ethernet port must share a PCIe switch, because an ordinary NIC often shares the host bridge.
    """
    shared = {}
    for port in candidates:
        bridges = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(gpu, port.route, strict=False))))
        if bridges >= (1 if port.is_infiniband else 2):
            shared[port] = bridges
    most = max(shared.values(), default=0)
    return [port for port, bridges in shared.items() if bridges == most][:_MAX_PORTS_OF_A_GPU]


def _read(port: _Candidate) -> RdmaPort | None:
    state = _word(port.folder / "state")
    if not state:
        return None
    rate = re.match(r"([0-9]{1,6}(?:\.[0-9])?) Gb/sec", read_text(port.folder / "rate") or "")
    counters = {
        name: count
        for group, names in _COUNTERS.items()
        for name in names
        if (count := read_int(port.folder / f"{group}/{name}")) is not None
    }
    return RdmaPort(
        address=port.route[-1],
        device=port.folder.parts[-3],
        number=int(port.folder.name),
        # The kernel reports ACTIVE_DEFER for a moment while a working port retrains.
        state=state.removesuffix("_DEFER"),
        physical_state=_word(port.folder / "phys_state"),
        gigabits=float(rate[1]) if rate else None,
        counters=counters,
    )


def _word(path: Path) -> str:
    """Return `ACTIVE` for a file that has `4: ACTIVE`."""
    match = re.fullmatch(r"[0-9]{1,3}: ([\w <>]{1,40})", read_text(path) or "", re.ASCII)
    return match[1] if match else ""
