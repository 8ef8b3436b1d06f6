"""What a simulated card loses when its power is cut: in a reboot, or when it is moved to another slot."""

import uuid
from copy import deepcopy
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import kernel_log, partitions
from gpuyard.simulator.faults import lifecycle
from gpuyard.simulator.intel import INTEGRATED_ADDRESS
from gpuyard.simulator.machine import SETTINGS_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.nvidia import persistence

# These answers of NVML describe the slot or its past events, and not the card that is in it.
_SLOT_ANSWERS = ("chassis_serial", "cluster_uuid", "clique_id", "peer.", "xid_gi.", "xid_ci.")


def reboot(root: Path, machine: SimulatedMachine) -> None:
    machine.boot_id = str(uuid.uuid4())
    machine.unlogged.clear()
    machine.cards = [card for card in machine.cards if not card.parent]
    for port in machine.ports.values():
        port.counters = {}
    for card in machine.cards:
        partitions.reset_mig(root, card)
        _start_afresh(root, card)
        lifecycle.after_power_loss(machine, card)
    if machine.persistence_daemon_root:
        persistence.start_daemon(machine, machine.persistence_daemon_root)


def require_removable(machine: SimulatedMachine, card: SimulatedDevice) -> None:
    if card.parent or card.address == INTEGRATED_ADDRESS:
        kind = "a virtual function" if card.parent else "an integrated GPU"
        raise GpuyardError(f"{card.address} is {kind}, and not a card")
    if machine.capture:
        raise GpuyardError(f"{card.address} is replayed from a capture, so it cannot be swapped")


def replace_card(root: Path, machine: SimulatedMachine, old: SimulatedDevice, new: SimulatedDevice) -> None:
    """Take the card `old` out of its slot, and put in a copy of `new`."""
    card = deepcopy(new)
    card.address, card.root, card.numa_node = old.address, old.root, old.numa_node
    card.iommu_group, card.xids, card.bindings = old.iommu_group, list(old.xids), old.bindings + 1
    card.insertions = old.insertions + 1
    card.nvml = {key: value for key, value in card.nvml.items() if not key.startswith(_SLOT_ANSWERS)}
    card.nvml |= {key: value for key, value in old.nvml.items() if key.startswith(_SLOT_ANSWERS)}
    if card.minor is not None:
        card.minor = _node_number(old.minor, [other.minor for other in machine.cards], first=0)
    if card.drm is not None:
        card.drm = _node_number(old.drm, [other.drm for other in machine.cards], first=1)
    machine.cards = [
        card if other.address == old.address else other
        for other in machine.cards
        if other.parent != old.address
    ]
    partitions.forget_mig(root, card.address)
    _start_afresh(root, card)
    machine.unlogged.append(kernel_log.card_found(card))
    lifecycle.after_power_loss(machine, card, moved=True)


def _start_afresh(root: Path, card: SimulatedDevice) -> None:
    card.driver = next(iter(card.takes), card.driver)
    card.open_in = []
    for path in (root / SETTINGS_FOLDER).glob(f"{card.nvml.get('uuid')}.*"):
        path.unlink()
    persistence.forget_card(card)


def _node_number(of_slot: int | None, taken: list[int | None], first: int) -> int:
    """Return the number of the slot's device node, or the lowest free one if it had none."""
    if of_slot is not None:
        return of_slot
    return next(number for number in range(first, first + len(taken) + 1) if number not in taken)
