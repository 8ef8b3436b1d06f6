"""Begins a card's faults, and ends or renews them when the card is reset, rebooted or moved."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import kernel_log
from gpuyard.simulator.faults import table
from gpuyard.simulator.faults.injection import Injection
from gpuyard.simulator.machine import Defect, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.nvidia.symptoms import RECOVERY_ACTION

_SURVIVE_REBOOT = {"overheat", "remap", "remapped-rows", "sram-threshold"}
_SURVIVE_MOVE = {*_SURVIVE_REBOOT, "miscompute"}
_SURVIVE_RESET = {
    *_SURVIVE_MOVE,
    *("stubborn", "lost", "reboot", "init-failed", "pcie-width", "fabric-degraded", "fabric-unhealthy"),
    *("hw-slowdown", "hw-thermal", "power-brake", "power-cap", "sw-thermal"),
}


def inject(machine: SimulatedMachine, card: SimulatedDevice, text: str) -> None:
    """Begin a fault, given as for `gpuyard simulate fault`."""
    name, options = table.parse(text)
    if "log-only" in options:
        scratch = deepcopy(machine)
        fault = Injection(scratch, scratch.cards[machine.cards.index(card)], name, options)
    else:
        fault = Injection(machine, card, name, options)
    table.FAULTS[name].inject(fault)
    card.named_in_log = fault.card.named_in_log
    if "needs" in options and RECOVERY_ACTION in card.nvml:
        fault.begin("reboot")
    if "silent" not in options:
        machine.unlogged += [replace(message, age=fault.number("age")) for message in fault.messages]
    lasts = options.keys() & {"needs", "survives", "returns"}
    if lasts and all(defect.fault != text for defect in card.defects):
        survives_reboot = options.get("survives") == "reboot" or lasts == {"returns"}
        card.defects.append(Defect(text, survives_reboot, fault.number("returns")))


def after_reset(machine: SimulatedMachine, card: SimulatedDevice) -> None:
    # A reset does not give the GPU what "Drain P2P" and "Recover IMEX Domain" ask for.
    unmet = {"recovery-action"} if card.amount("recovery-action") in (3, 5) else set()
    card.faults = [fault for fault in card.faults if fault in _SURVIVE_RESET | unmet]
    card.named_in_log = False
    _renew_defects(machine, card)


def after_power_loss(machine: SimulatedMachine, card: SimulatedDevice, *, moved: bool = False) -> None:
    lasting = _SURVIVE_MOVE if moved else _SURVIVE_REBOOT
    card.faults = [fault for fault in card.faults if fault in lasting]
    card.defects = [defect for defect in card.defects if defect.survives_reboot]
    card.counters, card.slowed_since, card.named_in_log = {}, {}, False
    _renew_defects(machine, card)


def due_defects(machine: SimulatedMachine) -> Iterator[tuple[SimulatedDevice, Defect]]:
    now = kernel_log.uptime_ns()
    for card in machine.cards:
        yield from ((card, defect) for defect in card.defects if defect.due_ns and defect.due_ns <= now)


def show_again(machine: SimulatedMachine, card: SimulatedDevice, defect: Defect) -> None:
    defect.due_ns = None
    # The card may have moved to a slot with no NIC, or have reached the limit of its Xids.
    with suppress(GpuyardError):
        inject(machine, card, defect.fault)


def _renew_defects(machine: SimulatedMachine, card: SimulatedDevice) -> None:
    for defect in list(card.defects):
        if defect.delay_seconds:
            defect.due_ns = kernel_log.uptime_ns() + defect.delay_seconds * 10**9
        else:
            show_again(machine, card, defect)
