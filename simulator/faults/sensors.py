"""The faults that show only in what NVML answers: memory errors, slowdowns, NVLinks and the fabric."""

from gpuyard.simulator.faults.injection import Injection
from gpuyard.simulator.nvidia.symptoms import SLOWDOWNS


def damage_memory(fault: Injection) -> None:
    fault.require("remap_failed" in fault.card.nvml, "does not report errors in its memory")
    fault.begin(amount=fault.value() if fault.name in fault.options else None)


def slow_down(fault: Injection) -> None:
    fault.require_nvidia()
    if "past" not in fault.options:
        fault.begin()
    for counter in SLOWDOWNS[fault.name][1]:
        fault.count(counter, fault.number("past") * 10**9)


def take_nvlink_down(fault: Injection) -> None:
    card, link = fault.card, fault.value(default=0)
    exists = link < int(card.nvml.get("switch_links", 0)) or f"peer.{link}" in card.nvml
    fault.require(exists, f"has no NVLink {link}")
    fault.begin(amount=card.amount(fault.name) | 1 << link)


def impair_fabric(fault: Injection) -> None:
    fault.require("fabric_state" in fault.card.nvml, "does not report the state of an NVLink fabric")
    fault.begin()
