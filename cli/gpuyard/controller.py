"""`gpuyard controller`."""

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

_RESOURCES = '{"requests": {"cpu": "10m", "memory": "128Mi"}}'
_DRIVER_ACCESS: dict[str, type] = {
    "runtimeClassName": str,
    "gpuDraEnabled": bool,
    "nriPlugin": dict,
    **dict.fromkeys(("additionalHostVolumes", "additionalVolumeMounts", "extraEnv"), list),
}
_DNS_LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


def _shaped(pattern: str, what: str) -> Any:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise typer.BadParameter(f"{value!r:.80} is not {what}")
        return value

    return check


def controller(
    namespace: Annotated[
        str,
        option("--namespace", "Where the agents run.", callback=_shaped(_DNS_LABEL, "a namespace's name")),
    ],
    agent_image: Annotated[
        str, option("--agent-image", "If not the image of --pod-name.", metavar="IMAGE")
    ] = "",
    pull_policy: Annotated[
        str,
        option(
            "--pull-policy",
            "For the agent's image.",
            callback=_shaped("Always|IfNotPresent|Never", "Always, IfNotPresent or Never"),
        ),
    ] = Installation.pull_policy,
    pull_secrets: Annotated[str, option("--pull-secrets", "For the agent's image.", metavar="NAME,...")] = "",
    agent_resources: Annotated[
        str, option("--agent-resources", "The agent's requests and limits.", metavar="JSON")
    ] = _RESOURCES,
    agent_priority_class: Annotated[
        str, option("--agent-priority-class", "Empty for none.", metavar="NAME")
    ] = "system-node-critical",
    host_root: options.HostRoot = Path(Installation.host_root),
    driver_root: options.DriverRoot = None,
    kubelet_root: options.KubeletRoot = Path(Installation.kubelet_root),
    device_plugin_dir: options.DevicePluginDir = None,
    cdi_dir: options.CdiDir = Path(Installation.cdi_dir),
    driver_access: Annotated[
        str, option("--driver-access", "In the mode none, the chart's value of that name.", metavar="JSON")
    ] = "{}",
    pods_from_kubelet: Annotated[
        bool, option("--pods-from-kubelet", "Agents list pods from their kubelet, not the API server.")
    ] = False,
    history_dir: Annotated[
        Path | None,
        option("--history-dir", "For the history's SQLite file; a temporary one if unset.", metavar="DIR"),
    ] = None,
    history_ephemeral: Annotated[
        bool, option("--history-ephemeral", "That folder goes with the pod, which status should say.")
    ] = False,
    history_backup: Annotated[
        BackupMode,
        option(
            "--history-backup",
            "Keep a copy of that folder on a volume or the node, or only restore earlier copies.",
            case_sensitive=False,
        ),
    ] = BackupMode.OFF,
    history_backup_class: Annotated[
        str,
        option("--history-backup-class", "That volume's StorageClass, if not the default.", metavar="NAME"),
    ] = "",
    history_backup_size: Annotated[
        str, option("--history-backup-size", "That volume's size.", metavar="QUANTITY")
    ] = "10Gi",
    history_database: Annotated[
        str | None,
        option(
            "--history-database",
            "PostgreSQL instead. Set it by its variable, as it has a password.",
            metavar="URL",
        ),
    ] = None,
    history_port: Annotated[
        int, option("--history-port", "On loopback, for `kubectl gpu`.", min=0, max=65535)
    ] = history.PORT,
    namespace_labels: Annotated[
        str,
        option(
            "--namespace-labels",
            "Put on the namespace while there is a policy.",
            metavar="KEY=VALUE,...",
            callback=_shaped(r"([\w./-]+=[\w.-]*(,|$))*", "a list of KEY=VALUE"),
        ),
    ] = "",
    kueue_config: Annotated[
        str,
        option(
            "--kueue-config",
            "The ConfigMap with Kueue's configuration.",
            metavar="NAMESPACE/NAME",
            callback=_shaped(f"{_DNS_LABEL}/[a-z0-9.-]+", "NAMESPACE/NAME"),
        ),
    ] = Installation.kueue_config,
    pod_name: Annotated[str | None, option("--pod-name", "This pod's name.", metavar="NAME")] = None,
    kubeconfig: options.Kubeconfig = None,
    metrics_port: options.MetricsPort = 8081,
    metrics_address: options.MetricsAddress = None,
    resync_interval: Annotated[float, seconds_option("--resync-interval", "How often to look unasked.")] = 60,
    lease_duration: Annotated[
        int, option("--lease-duration", "How long a dead leader is waited for.", metavar="SECONDS", min=3)
    ] = 15,
    api_timeout: options.ApiTimeout = 10,
    stall_timeout: options.StallTimeout = 60,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Keep the cluster as its ClusterPolicy says. The paths are those on the nodes."""
    installation = Installation(
        namespace=namespace,
        image=agent_image,
        pull_policy=pull_policy,
        pull_secrets=pull_secrets.replace(",", " ").split(),
        resources=_object(agent_resources, "--agent-resources", _RESOURCES),
        priority_class=agent_priority_class,
        host_root=_on_the_node(host_root, "--host-root"),
        kubelet_root=_on_the_node(kubelet_root, "--kubelet-root"),
        device_plugin_dir=_on_the_node(device_plugin_dir, "--device-plugin-dir")
        if device_plugin_dir
        else None,
        cdi_dir=_on_the_node(cdi_dir, "--cdi-dir"),
        driver_root=driver_root,
        driver_access=_driver_access(driver_access),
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
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Until kopf takes the signal over.

    import asyncio
    import gc

    from gpuyard.controller.main import run

    # With the usual thresholds, a fleet's objects are walked again and again while they are being read.
    gc.freeze()
    gc.set_threshold(50_000, 20, 10)
    with json_logging(log_level):
        asyncio.run(run(settings, installation))


def _object(text: str, flag: str, example: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise typer.BadParameter(f"give a JSON object such as {example}", param_hint=flag) from None


def _driver_access(text: str) -> dict[str, Any]:
    access = _object(text, flag := "--driver-access", '{"runtimeClassName": "nvidia"}')
    for key, value in access.items():
        if not isinstance(value, _DRIVER_ACCESS.get(key, ())):
            raise typer.BadParameter(f"{key!r:.40} is unknown, or is of the wrong type", param_hint=flag)
    if access.get("gpuDraEnabled") and access.get("nriPlugin", {}).get("enabled"):
        raise typer.BadParameter("NRI cannot be combined with DRA", param_hint=flag)
    return access


def _on_the_node(path: Path, flag: str) -> str:
    if not path.is_absolute():
        raise typer.BadParameter(f"{path} is not an absolute path", param_hint=flag)
    return str(path)
