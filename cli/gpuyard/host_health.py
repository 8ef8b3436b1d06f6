"""What `discover` and `selftest` conclude from one look at a GPU."""

from collections.abc import Sequence

from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import HealthFault
from gpuyard.domain.partitioning import Partition
from gpuyard.kubeletplugin.health import rules

NO_GPU = "No NVIDIA or Intel GPU is on the PCI bus."


def current_faults(gpu: Gpu, values: rules.Measurements) -> Sequence[HealthFault]:
    """The faults that an agent with the default policy would raise in its first check."""
    # The judge takes a record's time of 0 for an NVLink error at that moment, so this one is later.
    moment = rules.CheckTime(now=1, epoch="")
    return rules.after_check(rules.GpuHealth(), gpu, values, {}, AgentConfig(), moment).faults


def is_from_capture(partition: Partition) -> bool:
    """Only a capture shows a compute instance without its UUID, and it does not show where that is."""
    return len(partition.ids) > 1 and not partition.uuid
