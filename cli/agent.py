"""`gpuyard agent`."""

import gc
import os
import re
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.api.modes import MODE_LABEL, Mode
from gpuyard.api.sentinel import DEVICES_ANNOTATION, METADATA_PATH
from gpuyard.cli import options, rules
from gpuyard.cli.logs import logged
from gpuyard.cli.options import option, seconds
from gpuyard.kubeletplugin.settings import InventorySettings, Rules, Settings
from gpuyard.vendors.host import Host
from gpuyard.vendors.registry import VENDORS


def _host(value: str | None) -> str | None:
    if value and not re.fullmatch(r"[A-Za-z0-9.-]+|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*", value):
        raise typer.BadParameter("give a host's name or address, with no scheme or port")
    return value


def agent(
    node_name: Annotated[
        str, option("--node-name", "This node's name.", also="NODE_NAME", callback=options.node_name)
    ],
    host_root: options.HostRoot = Path("/"),
    runtime_host_root: Annotated[
        Path | None,
        option(
            "--runtime-host-root",
            "The host root as the container runtime sees it, if that differs: / when the agent is in a pod.",
            metavar="DIR",
        ),
    ] = None,
    driver_root: options.DriverRoot = None,
    kubelet_root: options.KubeletRoot = Path("/var/lib/kubelet"),
    cdi_dir: options.CdiDir = Path("/var/run/cdi"),
    mode: Annotated[
        Mode,
        option("--mode", f"How GPUs are offered, unless the Node has {MODE_LABEL}.", case_sensitive=False),
    ] = Mode.DRA,
    vendors: Annotated[str, option("--vendors", "Whose GPUs.", metavar="VENDOR,...")] = ",".join(VENDORS),
    allow_ids: Annotated[
        str, option("--allow-ids", "Of a vendor's GPUs, offer only these models.", metavar="VENDOR:ID,...")
    ] = "",
    deny_ids: Annotated[
        str, option("--deny-ids", "Do not offer these models.", metavar="VENDOR:ID,...")
    ] = "",
    by_path: Annotated[
        str,
        option("--by-path", "In dp mode, /dev/dri/by-path: single, all or none.", metavar="VENDOR:MODE,..."),
    ] = "",
    monitoring_resources: Annotated[
        bool, option("--monitoring-resources", "In dp mode, offer the vendors' monitoring resources too.")
    ] = False,
    injected_driver: Annotated[
        bool, option("--injected-driver", "Read the GPUs through a driver that is in this container.")
    ] = False,
    metadata_file: Annotated[bool, option("--metadata-file", f"Write {METADATA_PATH}.")] = False,
    output_path: Annotated[
        Path | None, option("--output-path", "Write that file here instead.", metavar="FILE")
    ] = None,
    pod_annotation: Annotated[
        bool,
        typer.Option(help=f"Keep {DEVICES_ANNOTATION} on pods.", envvar="GPUYARD_POD_ANNOTATION"),
    ] = True,
    max_failures: Annotated[
        int, option("--pod-mapper-max-consecutive-failures", "For how many intervals that may fail.", min=1)
    ] = 10,
    pod_interval: Annotated[float, seconds("--pod-mapper-interval", "How long those are.")] = 30,
    kubeconfig: Annotated[
        str | None,
        option("--kubeconfig", "On a host. It needs verified TLS and a credential.", metavar="FILE"),
    ] = None,
    kubelet_kubeconfig: Annotated[
        str | None, option("--kubelet-kubeconfig", "The same, to list pods from the kubelet.", metavar="FILE")
    ] = None,
    kubelet_host: Annotated[
        str | None,
        option(
            "--kubelet-host",
            "In a pod, list pods from the kubelet here.",
            also="KUBELET_HOST",
            metavar="HOST",
            callback=_host,
        ),
    ] = None,
    own_pod: Annotated[
        str | None, option("--own-pod", "This agent's pod: the records' source.", metavar="NAMESPACE/NAME")
    ] = None,
    metrics_port: options.MetricsPort = 9400,
    metrics_address: options.MetricsAddress = None,
    rescan_interval: Annotated[
        float, seconds("--rescan-interval", "How often to look at the GPUs unasked.")
    ] = 5,
    driver_timeout: options.DriverTimeout = 10,
    api_timeout: options.ApiTimeout = 10,
    stall_timeout: options.StallTimeout = 60,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Publish this node's GPUs and hand them to pods."""
    offered = Rules(
        vendors=rules.vendors(vendors),
        mode=mode,
        allow_ids=rules.device_ids(allow_ids, "--allow-ids"),
        deny_ids=rules.device_ids(deny_ids, "--deny-ids"),
        by_path=rules.by_path(by_path),
        monitoring=monitoring_resources,
    )
    inventory = InventorySettings(
        metadata_path=output_path.absolute()
        if output_path
        else Path(METADATA_PATH)
        if metadata_file
        else None,
        pod_annotation=pod_annotation,
        pod_interval=pod_interval,
        max_failures=max_failures,
        kubelet_kubeconfig=kubelet_kubeconfig,
        kubelet_host=kubelet_host,
        own_pod=own_pod,
    )
    if kubelet_kubeconfig and not kubeconfig and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise typer.BadParameter("on a host it needs --kubeconfig too", param_hint="--kubelet-kubeconfig")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Until the agent has something to clean up.
    # gRPC reads these on import. Its own log is not JSON, and we exec at once after every fork.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    import asyncio

    from gpuyard.kubeletplugin.agent import run

    gc.freeze()  # What was imported stays for good; collections need not walk it.
    with logged(log_level):
        settings = Settings(
            node_name=node_name,
            rules=offered,
            host=Host(host_root.resolve(), runtime_host_root, driver_root, driver_timeout, injected_driver),
            kubelet_root=kubelet_root.absolute(),
            cdi_dir=cdi_dir.absolute(),
            inventory=inventory,
            kubeconfig=kubeconfig or (None if kubelet_kubeconfig else os.environ.get("KUBECONFIG")),
            strict_kubeconfig=bool(kubeconfig),
            metrics_address=metrics_address,
            metrics_port=metrics_port,
            rescan_interval=rescan_interval,
            api_timeout=api_timeout,
            stall_timeout=stall_timeout,
        )
        asyncio.run(run(settings))
