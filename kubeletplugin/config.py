"""What the agent is told at start, and the paths that follow from it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpuyard.domain.agent_config import AgentConfig, HealthSettings
from gpuyard.vendors.hardware.host import Host

KUBELET_CHECKPOINT = "dra_manager_state"
STATE_FOLDER = "plugins/gpuyard.dev"


@dataclass(frozen=True)
class InventorySettings:
    metadata_path: Path | None
    pod_annotation: bool
    pod_interval: float
    max_failures: int
    kubelet_kubeconfig: str | None
    kubelet_host: str | None
    agent_pod: str | None


@dataclass(frozen=True)
class OtlpSettings:
    endpoint: str
    grpc: bool
    headers: Mapping[str, Path]
    """Each with the file that has its value."""
    ca_file: Path | None
    certificate: Path | None
    key: Path | None
    server_name: str | None
    skip_verify: bool
    interval: float


@dataclass(frozen=True)
class Settings:
    node_name: str
    config: AgentConfig
    host: Host
    kubelet_root: Path
    """The same path here as on the host, because the kubelet dials the socket paths that we give it."""
    device_plugin_dir: Path | None
    """None means that it is looked for."""
    cdi_dir: Path
    inventory: InventorySettings
    health: HealthSettings
    vendor_metrics: Collection[str]
    """The vendors whose own exporters' names are served too."""
    observer_metrics: Collection[str]
    """Those of them that are served in the mode `none` as well, where another stack usually serves them."""
    otlp: OtlpSettings | None
    mig_config_file: Path | None
    runtime_socket: Path | None
    kubeconfig: str | None
    strict_kubeconfig: bool
    metrics_address: str | None
    metrics_port: int
    rescan_interval: float
    api_timeout: float
    stall_timeout: float

    @property
    def recheck_interval(self) -> float:
        """For all but the GPUs. Pods wait on these checks, and a five-second job must be seen."""
        return min(self.rescan_interval, 5)

    @property
    def scan_interval(self) -> float:
        """A check is a scan that also measures."""
        return min(self.rescan_interval, self.health.check_interval_seconds)

    @property
    def state_dir(self) -> Path:
        return self.kubelet_root / STATE_FOLDER
