"""What the agent is told at start, and the paths that follow from it."""

from dataclasses import dataclass
from pathlib import Path

from gpuyard.vendors.host import Host


@dataclass(frozen=True)
class Settings:
    node_name: str
    host: Host
    kubelet_root: Path
    """The same path here as on the host, because the kubelet dials the socket paths that we give it."""
    cdi_dir: Path
    kubeconfig: str | None
    metrics_address: str | None
    metrics_port: int
    rescan_interval: float
    api_timeout: float
    stall_timeout: float

    @property
    def state_dir(self) -> Path:
        return self.kubelet_root / "plugins" / "gpuyard.dev"
