"""The command `gpuyard controller`, which checks its flags and then runs the controller."""

import json
import re
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuyard.api import history
from gpuyard.cli import options
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.options import option, seconds_option
from gpuyard.controller.config import BackupMode, HistoryBackup, Installation, Settings

_DEFAULT_AGENT_RESOURCES = '{"requests": {"cpu": "10m", "memory": "128Mi"}}'
_DRIVER_ACCESS_TYPES: dict[str, type] = {
    "runtimeClassName": str,
    "gpuDraEnabled": bool,
    "nriPlugin": dict,
    "additionalHostVolumes": list,
    "additionalVolumeMounts": list,
    "extraEnv": list,
}
_DNS_LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


def _must_match(pattern: str, what: str) -> Any:
    """Return an option's callback that refuses any other value."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise typer.BadParameter(f"{value!r:.80} is not {what}")
        return value

    return check


def controller(
    namespace: Annotated[
        str,
        option(
            "--namespace",
            "The namespace in which the controller and the agents run.",
            metavar="NAMESPACE",
            callback=_must_match(_DNS_LABEL, "a namespace's name"),
        ),
    ],
    agent_image: Annotated[
        str,
        option(
            "--agent-image",
            "The image that the agents run. The default is that of --pod-name.",
            metavar="IMAGE",
        ),
    ] = "",
    pull_policy: Annotated[
        str,
        option(
            "--pull-policy",
            "The pull policy of the agent's image.",
            metavar="POLICY",
            callback=_must_match("Always|IfNotPresent|Never", "Always, IfNotPresent or Never"),
        ),
    ] = Installation.pull_policy,
    pull_secrets: Annotated[
        str, option("--pull-secrets", "The Secrets with which to pull the agent's image.", metavar="NAME,...")
    ] = "",
    agent_resources: Annotated[
        str, option("--agent-resources", "The agent's resource requests and limits.", metavar="JSON")
    ] = _DEFAULT_AGENT_RESOURCES,
    agent_priority_class: Annotated[
        str, option("--agent-priority-class", "The agent's PriorityClass, or empty for none.", metavar="NAME")
    ] = "system-node-critical",
    host_root: options.HostRoot = Path(Installation.host_root),
    driver_root: options.DriverRoot = None,
    kubelet_root: options.KubeletRoot = Path(Installation.kubelet_root),
    device_plugin_dir: options.DevicePluginDir = None,
    cdi_dir: options.CdiDir = Path(Installation.cdi_dir),
    driver_access: Annotated[
        str,
        option(
            "--driver-access",
            "How an agent in the mode none reaches the GPU driver. This is the chart's value driverAccess.",
            metavar="JSON",
        ),
    ] = "{}",
    pods_from_kubelet: Annotated[
        bool,
        option("--pods-from-kubelet", "Have the agents list pods from their kubelet, not the API server."),
    ] = False,
    history_dir: Annotated[
        Path | None,
        option(
            "--history-dir",
            "The folder for the history's SQLite file. The default is a temporary folder.",
            metavar="DIR",
        ),
    ] = None,
    history_ephemeral: Annotated[
        bool,
        option(
            "--history-ephemeral", "Report in the policy's status that --history-dir is lost with the pod."
        ),
    ] = False,
    history_backup: Annotated[
        BackupMode,
        option(
            "--history-backup",
            "Give `on` to back the history up on a volume or the node, `restore` to only read "
            "earlier backups, or `off`.",
            case_sensitive=False,
        ),
    ] = BackupMode.OFF,
    history_backup_class: Annotated[
        str,
        option(
            "--history-backup-class",
            "The StorageClass of the backup's volume, if not the default one.",
            metavar="NAME",
        ),
    ] = "",
    history_backup_size: Annotated[
        str, option("--history-backup-size", "The size of the backup's volume.", metavar="QUANTITY")
    ] = "10Gi",
    history_database: Annotated[
        str | None,
        option(
            "--history-database",
            "Keep the history in this PostgreSQL database. Use the variable, since the URL has a password.",
            metavar="URL",
        ),
    ] = None,
    history_port: Annotated[
        int,
        option(
            "--history-port",
            "The loopback port on which `kubectl gpu` reads the history.",
            metavar="PORT",
            min=0,
            max=65535,
        ),
    ] = history.PORT,
    namespace_labels: Annotated[
        str,
        option(
            "--namespace-labels",
            "The labels to put on the namespace while there is a ClusterPolicy.",
            metavar="KEY=VALUE,...",
            callback=_must_match(r"([\w./-]+=[\w.-]*(,|$))*", "a list of KEY=VALUE"),
        ),
    ] = "",
    kueue_config: Annotated[
        str,
        option(
            "--kueue-config",
            "The ConfigMap that holds Kueue's configuration.",
            metavar="NAMESPACE/NAME",
            callback=_must_match(f"{_DNS_LABEL}/[a-z0-9.-]+", "NAMESPACE/NAME"),
        ),
    ] = Installation.kueue_config,
    pod_name: Annotated[
        str | None, option("--pod-name", "The name of the pod in which the controller runs.", metavar="NAME")
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    metrics_port: options.MetricsPort = 8081,
    metrics_address: options.MetricsAddress = None,
    resync_interval: Annotated[
        float, seconds_option("--resync-interval", "How often to reconcile when nothing has changed.")
    ] = 60,
    lease_duration: Annotated[
        int,
        option(
            "--lease-duration",
            "How long a standby waits before it replaces a dead leader.",
            metavar="SECONDS",
            min=3,
        ),
    ] = 15,
    api_timeout: options.ApiTimeout = 10,
    stall_timeout: options.StallTimeout = 60,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Run the controller, which keeps the cluster as its ClusterPolicy says.

    The flags for the host, the driver, the kubelet and CDI give paths on the GPU nodes.
    """
    installation = Installation(
        namespace=namespace,
        image=agent_image,
        pull_policy=pull_policy,
        pull_secrets=pull_secrets.replace(",", " ").split(),
        resources=_json_object(agent_resources, "--agent-resources", _DEFAULT_AGENT_RESOURCES),
        priority_class=agent_priority_class,
        host_root=_absolute_path(host_root, "--host-root"),
        kubelet_root=_absolute_path(kubelet_root, "--kubelet-root"),
        device_plugin_dir=_absolute_path(device_plugin_dir, "--device-plugin-dir")
        if device_plugin_dir
        else None,
        cdi_dir=_absolute_path(cdi_dir, "--cdi-dir"),
        driver_root=driver_root,
        driver_access=_parse_driver_access(driver_access),
        pods_from_kubelet=pods_from_kubelet,
        namespace_labels=dict(re.findall("([^=,]+)=([^,]*)", namespace_labels)),
        kueue_config=kueue_config,
    )
    backup = None
    if history_backup is not BackupMode.OFF:
        if history_database or not (history_dir and pod_name):
            problem = "it needs --history-dir and --pod-name, and is not for PostgreSQL"
            raise typer.BadParameter(problem, param_hint="--history-backup")
        backup = HistoryBackup(
            history_backup, pod_name, installation.kubelet_root, history_backup_class, history_backup_size
        )
    settings = Settings(
        kubeconfig=kubeconfig,
        pod_name=pod_name,
        metrics_address=metrics_address,
        metrics_port=metrics_port,
        resync_interval=resync_interval,
        lease_seconds=lease_duration,
        api_timeout=api_timeout,
        stall_timeout=stall_timeout,
        history_dir=history_dir and history_dir.absolute(),
        history_url=history_database,
        history_persistent=bool(history_database or (history_dir and not history_ephemeral)),
        history_port=history_port,
        history_backup=backup,
    )
    # The controller installs its own handler once it has started.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    import asyncio
    import gc

    from gpuyard.controller.main import run

    # With the usual thresholds, a fleet's objects are walked again and again while they are being read.
    gc.freeze()
    gc.set_threshold(50_000, 20, 10)
    with json_logging(log_level):
        asyncio.run(run(settings, installation))


def _json_object(text: str, flag: str, example: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise typer.BadParameter(f"give a JSON object such as {example}", param_hint=flag) from None


def _parse_driver_access(text: str) -> dict[str, Any]:
    flag = "--driver-access"
    access = _json_object(text, flag, '{"runtimeClassName": "my-runtime"}')
    for key, value in access.items():
        if not isinstance(value, _DRIVER_ACCESS_TYPES.get(key, ())):
            raise typer.BadParameter(f"{key!r:.40} is unknown, or is of the wrong type", param_hint=flag)
    if access.get("gpuDraEnabled") and access.get("nriPlugin", {}).get("enabled"):
        raise typer.BadParameter("NRI cannot be combined with DRA", param_hint=flag)
    return access


def _absolute_path(path: Path, flag: str) -> str:
    if not path.is_absolute():
        raise typer.BadParameter(f"{path} is not an absolute path", param_hint=flag)
    return str(path)
