"""Everything that the agent is started with: the policy's settings, and the node's paths and credentials."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.domain.agent_config import AgentConfig
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.running_operators import RunningOperators

KUBELET_CHECKPOINT = "dra_manager_state"
"""The kubelet's own checkpoint of prepared claims, in its root folder."""
STATE_FOLDER = "plugins/gpuyard.dev"
"""The agent's state folder, in the kubelet's root folder."""

_LONGEST_RECHECK_SECONDS = 5


@dataclass(frozen=True)
class InventorySettings:
    """Where the agent finds the node's pods, and where it writes NVSentinel's metadata file."""

    metadata_path: Path | None
    pod_interval: float
    kubelet_kubeconfig: str | None
    kubelet_host: str | None
    agent_pod: str | None
    """The `namespace/name` of the agent's own pod, if it runs in one."""


@dataclass(frozen=True)
class OtlpSettings:
    endpoint: str
    grpc: bool
    headers: Mapping[str, Path]
    """The file that has each header's value, by the header's name."""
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
    """The settings that come from the ClusterPolicy, or from the flags that override them."""
    host: Host
    kubelet_root: Path
    """It must have the same path as on the host, because the kubelet dials our sockets by their paths."""
    device_plugin_dir: Path | None
    """If this is None, the folder is detected."""
    cdi_dir: Path
    inventory: InventorySettings
    otlp: OtlpSettings | None
    mig_config_file: Path | None
    plugin_config_dir: Path | None
    """The folder that has one device plugin config in each file."""
    runtime_socket: Path | None
    kubeconfig: str | None
    strict_kubeconfig: bool
    """Whether the kubeconfig must have verified TLS and a credential."""
    metrics_address: str | None
    metrics_port: int
    api_timeout: float
    stall_timeout: float
    operators: RunningOperators = field(default_factory=RunningOperators)

    @property
    def recheck_interval(self) -> float:
        """How often everything but the GPUs is checked. Pods wait on this, and short jobs must be seen."""
        return min(self.config.rescan_interval_seconds, _LONGEST_RECHECK_SECONDS)

    @property
    def scan_interval(self) -> float:
        """How often the GPUs are scanned. A health check is a scan that also takes measurements."""
        return min(self.config.rescan_interval_seconds, self.config.check_interval_seconds)

    @property
    def state_dir(self) -> Path:
        return self.kubelet_root / STATE_FOLDER
