"""`gpuyard agent`."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

from gpuyard.api.modes import MODE_LABEL, Mode
from gpuyard.cli import options, rules
from gpuyard.cli.logs import logged
from gpuyard.cli.options import option, seconds
from gpuyard.kubeletplugin.settings import Rules, Settings
from gpuyard.vendors.host import Host
from gpuyard.vendors.registry import VENDORS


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
    kubeconfig: options.Kubeconfig = None,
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
            host=Host(host_root.resolve(), runtime_host_root, driver_root, driver_timeout),
            kubelet_root=kubelet_root.absolute(),
            cdi_dir=cdi_dir.absolute(),
            kubeconfig=kubeconfig,
            metrics_address=metrics_address,
            metrics_port=metrics_port,
            rescan_interval=rescan_interval,
            api_timeout=api_timeout,
            stall_timeout=stall_timeout,
        )
        asyncio.run(run(settings))
