"""Sets the load that the simulated NVML reports for a GPU or a MIG instance."""

from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.gpu import MIB
from gpuyard.simulator.machine import NVIDIA, SimulatedDevice
from gpuyard.simulator.partitions import read_mig

# These are GPM's metrics for the graphics engine and for the cores.
_BUSY_METRICS = (1, 2)


def set_load(root: Path, card: SimulatedDevice, percent: int, memory_mib: int, start: int | None) -> None:
    if card.vendor_id != NVIDIA:
        raise GpuyardError(f"{card.address} is not an NVIDIA GPU, and only those have a simulated load")
    if start is None:
        prefix = ""
        total_mib = (int(card.nvml.get("memory", 0)) - int(card.nvml.get("memory_reserved", 0))) // MIB
        card.nvml["utilization"] = percent
    else:
        prefix = f"instance.{start}."
        total_mib = _instance_mib(root, card, start)
    if memory_mib > total_mib:
        raise GpuyardError(f"{memory_mib} MiB cannot be in use, because there are only {total_mib} MiB")
    card.nvml[f"{prefix}memory_used"] = memory_mib * MIB
    if "gpm" in card.nvml:
        card.nvml |= {f"{prefix}gpm.{number}": percent for number in _BUSY_METRICS}


def _instance_mib(root: Path, card: SimulatedDevice, start: int) -> int:
    instances = [
        value.split() for key, value in read_mig(root, card.address).items() if key.startswith("gi.")
    ]
    profile_ids = {int(first): profile_id for profile_id, first in instances}
    profiles = [str(value).split() for key, value in card.nvml.items() if key.startswith("profile.")]
    for profile_id, *_, mib in profiles:
        if profile_id == profile_ids.get(start):
            return int(mib)
    starts = ", ".join(map(str, sorted(profile_ids)))
    known = f"its instances begin at {starts}" if starts else "it has none"
    raise GpuyardError(f"no MIG instance of {card.address} begins at slice {start}; {known}")
