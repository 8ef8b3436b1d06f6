"""The faults of a GPU's PCIe link, and of the InfiniBand port next to it."""

from gpuyard.simulator import kernel_log
from gpuyard.simulator.faults.injection import Injection
from gpuyard.simulator.machine import SimulatedPort

# Each severity has its counter, its name in the log, and the layer and agent of the simulated error.
_AER_SEVERITIES = {
    "aer-correctable": ("aer_dev_correctable", "Correctable", "Physical Layer, (Receiver ID)"),
    "aer-nonfatal": ("aer_dev_nonfatal", "Uncorrectable (Non-Fatal)", "Transaction Layer, (Requester ID)"),
    "aer-fatal": ("aer_dev_fatal", "Uncorrectable (Fatal)", "Data Link Layer, (Receiver ID)"),
}
_NIC_MESSAGES = {
    "nic-power": "mlx5_pcie_event:299:(pid 9): Detected insufficient power on the PCIe slot (27W).",
    "nic-overheat": "Port module event[error]: module 0, Cable error, High Temperature",
}


def report_aer(fault: Injection) -> None:
    card = fault.card
    _require_link(fault)
    counter, severity, cause = _AER_SEVERITIES[fault.name]
    fault.count(counter, fault.value())
    priority = kernel_log.WARNING if fault.name == "aer-correctable" else kernel_log.ERROR
    port = f"{(card.root or 'pci0000:00').removeprefix('pci')}:01.0"
    received = (
        f"{'Multiple ' if fault.value() > 1 else ''}{severity} error message received from {card.address}"
    )
    fault.messages.append(kernel_log.of_device("pcieport", port, f"AER: {received}", kernel_log.INFO))
    fault.log_as_driver(f"PCIe Bus Error: severity={severity}, type={cause}", priority)
    if fault.name != "aer-correctable":
        outcome = "failed" if fault.name == "aer-fatal" else "successful"
        recovery = f"AER: device recovery {outcome}"
        fault.messages.append(kernel_log.of_device("pcieport", port, recovery, kernel_log.INFO))


def narrow_link(fault: Injection) -> None:
    _require_link(fault)
    fault.require(fault.value() < fault.card.pcie_lanes, f"has only {fault.card.pcie_lanes} lanes")
    fault.begin(amount=fault.value())


def replay_packets(fault: Injection) -> None:
    fault.require("pcie_replays" in fault.card.nvml, "does not count PCIe replays")
    fault.count("pcie_replays", fault.value())


def take_port_down(fault: Injection) -> None:
    port = _port(fault)
    if port.state == "up":
        _count(port, "link_downed", 1)
    port.state = "down"


def bring_port_up(fault: Injection) -> None:
    _port(fault).state = "up"


def flap_port(fault: Injection) -> None:
    _count(_port(fault), "link_downed", fault.value())


def slow_port(fault: Injection) -> None:
    _port(fault).lanes = 2


def count_port_errors(fault: Injection) -> None:
    _count(_port(fault), fault.options.get("counter", "symbol_error"), fault.value())


def log_nic_event(fault: Injection) -> None:
    fault.messages.append(kernel_log.of_device("mlx5_core", _port(fault).address, _NIC_MESSAGES[fault.name]))


def _require_link(fault: Injection) -> None:
    fault.require(fault.card.pcie_lanes and not fault.card.parent, "has no simulated PCIe link of its own")


def _port(fault: Injection) -> SimulatedPort:
    ports = fault.machine.ports_next_to(fault.card)
    fault.require(ports, "has no InfiniBand port next to it")
    return ports[0]


def _count(port: SimulatedPort, counter: str, rise: int) -> None:
    port.counters[counter] = port.counters.get(counter, 0) + rise
