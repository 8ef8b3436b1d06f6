"""The controller's configuration, which comes from its flags and holds under any ClusterPolicy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

AGENT_NAME = "gpuyard-agent"
"""The name of the agent's DaemonSet and of its ServiceAccount."""


@dataclass(frozen=True)
class Installation:
    """Facts about the cluster and its nodes, from which the controller builds the pods that it deploys."""

    namespace: str
    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: Sequence[str] = ()
    resources: Mapping[str, Any] = field(default_factory=dict)
    priority_class: str = ""
    host_root: str = "/"
    kubelet_root: str = "/var/lib/kubelet"
    device_plugin_dir: str | None = None
    """With None, each agent finds the folder by itself."""
    cdi_dir: str = "/var/run/cdi"
    driver_root: str | None = None
    driver_access: Mapping[str, Any] = field(default_factory=dict)
    """The chart's value `driverAccess`."""
    pods_from_kubelet: bool = False
    namespace_labels: Mapping[str, str] = field(default_factory=dict)
    kueue_config: str = "kueue-system/kueue-manager-config"
    """The ConfigMap with Kueue's configuration, as `namespace/name`."""


class BackupMode(StrEnum):
    ON = "on"
    RESTORE = "restore"
    """Earlier backups are moved into the database, which is itself persistent."""
    OFF = "off"


@dataclass(frozen=True)
class HistoryBackup:
    mode: BackupMode
    pod_name: str
    kubelet_root: str
    storage_class: str
    """It is empty for the cluster's default StorageClass, if there is one."""
    size: str


@dataclass(frozen=True)
class Settings:
    """The settings of the controller's own process."""

    kubeconfig: str | None
    pod_name: str | None
    metrics_address: str | None
    metrics_port: int
    resync_interval: float
    lease_seconds: int
    api_timeout: float
    stall_timeout: float
    history_dir: Path | None
    history_url: str | None = field(repr=False)
    history_persistent: bool
    history_port: int
    history_backup: HistoryBackup | None = None
