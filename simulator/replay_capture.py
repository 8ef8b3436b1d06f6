"""Builds a host from a real `nvidia-smi -q -x` capture. What the capture lacks, the host does not report."""

from pathlib import Path

from gpuyard.domain.gpu import Unavailability
from gpuyard.simulator import replay_nvml, tree
from gpuyard.simulator.host import SimulatedHost
from gpuyard.simulator.machine import NVIDIA, SimulatedDevice, SimulatedMachine
from gpuyard.vendors.nvidia.hardware.capture.parser import read_capture


def create(root: Path, path: Path, driver_root: str = "/") -> SimulatedHost:
    capture = read_capture(path)
    machine = SimulatedMachine([], driver_root=driver_root, capture=capture.document.xml)
    instances = tree.Tree()
    replay_nvml.set_driver(machine, capture.driver)
    for device in capture.devices:
        card = SimulatedDevice(
            device.address, NVIDIA, device.device_id, device.class_code or 0x0302, "nvidia"
        )
        if device.subsystem_vendor_id is not None and device.subsystem_device_id is not None:
            card.subsystem = device.subsystem_vendor_id, device.subsystem_device_id
        reading = capture.cards[card.address]
        if isinstance(reading, Unavailability):
            replay_nvml.set_problem(machine, card, reading)
        else:
            replay_nvml.set_reading(card, reading, capture.values[card.address])
            instances |= replay_nvml.mig_state(card.address, reading)
        machine.cards.append(card)
    replay_nvml.give_minors(machine.cards)
    host = SimulatedHost.create(root, machine)
    tree.update(root, {}, instances, root)
    return host
