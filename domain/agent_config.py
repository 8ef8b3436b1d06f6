from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gpuyard.api.health import XidClass
from gpuyard.api.modes import ByPath, MigStrategy, Mode
from gpuyard.domain.gpu import Gpu


@dataclass(frozen=True)
class AgentConfig:
    """Which GPUs are offered, and how. The mappings are by vendor."""

    vendors: Collection[str]
    mode: Mode = Mode.DRA
    """Unless the Node's label says otherwise."""
    allow_ids: Mapping[str, Collection[int]] = field(default_factory=dict)
    deny_ids: Mapping[str, Collection[int]] = field(default_factory=dict)
    by_path: Mapping[str, ByPath] = field(default_factory=dict)
    resource_monitoring: bool = False
    mig_on_demand: bool = False
    manage_binding: bool = False
    mig_strategy: MigStrategy = MigStrategy.SINGLE
    allow_mps: bool = False

    def allows(self, gpu: Gpu) -> bool:
        allowed, denied = self.allow_ids.get(gpu.vendor), self.deny_ids.get(gpu.vendor, ())
        return (not allowed or gpu.pci.device_id in allowed) and gpu.pci.device_id not in denied


@dataclass(frozen=True)
class HealthSettings:
    check_interval_seconds: float = 5
    core_temperature_threshold: int = 100
    memory_temperature_threshold: int = 100
    xids: Mapping[int, XidClass] = field(default_factory=dict)
    """In place of what the vendor's table says."""
    unknown_xids: XidClass | None = None
    """None means that they only warn."""
    device_taints: bool = True
    """Whether to use them where the API server keeps them."""
    wait_for_fabric: bool = True
