"""What the simulated NVML answers about a GPU, given its faults."""

from gpuyard.simulator.kernel_log import uptime_ns
from gpuyard.simulator.machine import NVIDIA, SimulatedDevice

RECOVERY_ACTION = "field.230"
_GPU_IDLE = 0x1
# Each slowdown has its clock event reasons, and the answers that count its nanoseconds.
SLOWDOWNS = {
    "overheat": (0x40, ("field.270",)),
    "hw-slowdown": (0x8, ()),
    "hw-thermal": (0x8 | 0x40, ("field.270",)),
    "power-brake": (0x8 | 0x80, ("field.271",)),
    "power-cap": (0x4, ("violation.0",)),
    "sw-thermal": (0x20, ("field.269", "violation.1")),
}
# In the fabric's health mask, two bits make a flag: 1 is true and 2 is false. Bits 8 to 11 are a number,
# of which 1 says that the configuration is right.
HEALTHY_FABRIC_MASK = 0b0001_10_10_10_10
_ANSWERS: dict[str, dict[str, int]] = {
    "overheat": {"temperature": 105},
    "ecc": {"ecc_uncorrected.0": 1, "ecc_uncorrected.1": 1},
    "remap": {"remap_failed": 1},
    "remap-pending": {"remap_pending": 1},
    "repair-pending": {"channel_repair_pending": 1},
    "sram-threshold": {"sram_threshold_exceeded": 1},
    "fabric-degraded": {"fabric_summary": 3, "fabric_health": 0b0001_10_10_10_01},
    "fabric-unhealthy": {"fabric_summary": 2, "fabric_health": 0b0001_10_01_10_10},
    "lost": {"lost": 1},
    "hang": {"hang": 1},
}


def answers(card: SimulatedDevice) -> dict[str, object]:
    known: dict[str, object] = {
        "pci_ids": (card.device_id or 0) << 16 | NVIDIA,
        "minor_number": card.minor,
        "temperature": 35,
    }
    known |= {f"xid.{position}": xid for position, xid in enumerate(card.xids)} | card.nvml
    for fault in card.faults:
        known |= _ANSWERS.get(fault, {})
    if action := recovery_action(card):
        known[RECOVERY_ACTION] = action
    if "remapped-rows" in card.faults:
        known["rows_uncorrected"] = card.amount("remapped-rows")
    if "nvlink-down" in card.faults:
        known["link_down_mask"] = card.amount("nvlink-down")
    for key in card.counters.keys() & card.nvml.keys():
        known[key] = int(card.nvml[key]) + card.counters[key]
    if slowdowns := [SLOWDOWNS[fault] for fault in card.faults if fault in SLOWDOWNS]:
        reasons = int(card.nvml.get("clock_reasons", 0)) & ~_GPU_IDLE
        for bits, _ in slowdowns:
            reasons |= bits
        known["clock_reasons"] = reasons
    return known | {f"since.{key}": began for key, began in card.slowed_since.items()}


def recovery_action(card: SimulatedDevice) -> int:
    """Return the recovery action that the GPU's faults call for, as NVML numbers them."""
    if "reboot" in card.faults:
        return 2
    return card.amount("recovery-action") or int("reset" in card.faults)


def count_time_slowed(card: SimulatedDevice) -> None:
    """Start the counters of the slowdowns that have begun, and stop those of the ones that have ended."""
    running = {key for fault in card.faults for key in SLOWDOWNS.get(fault, (0, ()))[1] if key in card.nvml}
    now = uptime_ns()
    for key in card.slowed_since.keys() - running:
        card.counters[key] = card.counters.get(key, 0) + max(0, now - card.slowed_since.pop(key))
    for key in sorted(running):
        card.slowed_since.setdefault(key, now)
