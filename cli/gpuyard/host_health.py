"""Judges a GPU from a single reading, for `discover` and `selftest`, which run without an agent."""

from collections.abc import Sequence

from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import HealthFault
from gpuyard.domain.partitioning import Partition
from gpuyard.kubeletplugin.health import rules
from gpuyard.kubeletplugin.health.gpu_health import CheckTime, GpuHealth

NO_GPU = "No NVIDIA or Intel GPU is on the PCI bus."


def current_faults(gpu: Gpu, values: rules.Measurements) -> Sequence[HealthFault]:
    """Return the faults that an agent with the default policy would raise in its first health check."""
    # A new GpuHealth has 0 as the time of its last NVLink error, so a check at time 0 would report one.
    check_time = CheckTime(now=1, epoch="")
    return rules.after_check(GpuHealth(), gpu, values, {}, AgentConfig(), check_time).faults


def is_from_capture(partition: Partition) -> bool:
    """Only a capture of nvidia-smi has a compute instance without a UUID. Its placement is unknown too."""
    return len(partition.ids) > 1 and not partition.uuid
