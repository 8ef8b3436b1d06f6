"""The sysfs files of a GPU's PCIe link: its width, its speed and its AER counters."""

from gpuyard.simulator.machine import SimulatedDevice
from gpuyard.simulator.tree import Tree, text

_GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
_CORRECTABLE = ("RxErr", "BadTLP", "BadDLLP", "Rollover", "Timeout", "NonFatalErr", "CorrIntErr", "HeaderOF")
_UNCORRECTABLE = (
    *("Undefined", "DLP", "SDES", "TLP", "FCP", "CmpltTO", "CmpltAbrt", "UnxCmplt", "RxOF", "MalfTLP"),
    *("ECRC", "UnsupReq", "ACSViol", "UncorrIntErr", "BlockedTLP", "AtomicOpBlocked", "TLPBlockedErr"),
    "PoisonTLPBlocked",
)
# Each file has its errors' names, the one error that is simulated, and the name of its total.
_AER_FILES = {
    "aer_dev_correctable": (_CORRECTABLE, "RxErr", "TOTAL_ERR_COR"),
    "aer_dev_nonfatal": (_UNCORRECTABLE, "CmpltTO", "TOTAL_ERR_NONFATAL"),
    "aer_dev_fatal": (_UNCORRECTABLE, "DLP", "TOTAL_ERR_FATAL"),
}


def tree(card: SimulatedDevice, folder: str) -> Tree:
    if not card.pcie_lanes or card.parent:
        return {}
    speed = f"{_GIGATRANSFERS[card.pcie_generation]} GT/s PCIe"
    values = {
        "max_link_width": card.pcie_lanes,
        "current_link_width": card.amount("pcie-width") or card.pcie_lanes,
        "max_link_speed": speed,
        "current_link_speed": speed,
    }
    for file, (names, simulated, total) in _AER_FILES.items():
        count = card.counters.get(file, 0)
        lines = [f"{name} {count if name == simulated else 0}" for name in names]
        values[file] = "\n".join([*lines, f"{total} {count}"])
    return {f"{folder}/{name}": text(value) for name, value in values.items()}
