"""What the controller is told at start: facts about the cluster, which hold under any policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

AGENT_NAME = "gpuyard-agent"
"""The name of its DaemonSet, and of its account."""


@dataclass(frozen=True)
class Installation:
    namespace: str
    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: Sequence[str] = ()
    resources: Mapping[str, Any] = field(default_factory=dict)
    priority_class: str = ""
    host_root: str = "/"
    kubelet_root: str = "/var/lib/kubelet"
    device_plugin_dir: str | None = None
    """None leaves it to each agent to find."""
    cdi_dir: str = "/var/run/cdi"
    driver_root: str | None = None
    driver_access: Mapping[str, Any] = field(default_factory=dict)
    """As the chart's value of that name."""
    pods_from_kubelet: bool = False
    namespace_labels: Mapping[str, str] = field(default_factory=dict)
    kueue_config: str = "kueue-system/kueue-manager-config"
    """A ConfigMap, as `namespace/name`."""


class BackupMode(StrEnum):
    ON = "on"
    RESTORE = "restore"
    """Earlier backups are moved into the store, which is itself persistent."""
    OFF = "off"


@dataclass(frozen=True)
class HistoryBackup:
    mode: BackupMode
    pod_name: str
    kubelet_root: str
    storage_class: str
    """Empty for the cluster's default, if it has one."""
    size: str


@dataclass(frozen=True)
class Settings:
    """Of the process itself."""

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
