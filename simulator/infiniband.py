"""The sysfs files of a host's InfiniBand devices, each a ConnectX-7 function with one port."""

from gpuyard.simulator.machine import SimulatedMachine, SimulatedPort
from gpuyard.simulator.tree import Tree, link, text

COUNTER_FOLDERS = {
    "link_downed": "counters",
    "symbol_error": "counters",
    "link_error_recovery": "counters",
    "port_rcv_errors": "counters",
    "port_xmit_discards": "counters",
    "excessive_buffer_overrun_errors": "counters",
    "local_link_integrity_errors": "counters",
    "local_ack_timeout_err": "hw_counters",
    "rnr_nak_retry_err": "hw_counters",
}
LANES = 4

_STATES = {
    "up": ("4: ACTIVE", "5: LinkUp"),
    "down": ("1: DOWN", "2: Polling"),
    "uncabled": ("1: DOWN", "3: Disabled"),
}


def tree(machine: SimulatedMachine) -> Tree:
    files: Tree = {}
    for name, port in machine.ports.items():
        function = f"sys/devices/{port.root}/{port.address}"
        device = f"{function}/infiniband/{name}"
        files |= {f"{function}/vendor": text("0x15b3"), f"{device}/hca_type": text("MT4129")}
        files |= {f"{device}/ports/1/{file}": text(value) for file, value in _port_files(port).items()}
        files |= link(f"{device}/device", function) | link(f"sys/class/infiniband/{name}", device)
    return files


def _port_files(port: SimulatedPort) -> dict[str, object]:
    state, physical_state = _STATES[port.state]
    # A port with no link shows the lowest rate that there is.
    rate = f"{100 * port.lanes} Gb/sec ({port.lanes}X NDR)" if port.state == "up" else "10 Gb/sec (4X SDR)"
    return {
        "state": state,
        "phys_state": physical_state,
        "rate": rate,
        "link_layer": "InfiniBand",
        **{f"{folder}/{name}": port.counters.get(name, 0) for name, folder in COUNTER_FOLDERS.items()},
    }
