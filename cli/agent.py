"""`gpuyard agent`."""

import gc
import logging
import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli import options
from gpuyard.cli.logs import log_as_json
from gpuyard.cli.options import option, seconds
from gpuyard.vendors.host import Host

log = logging.getLogger(__name__)


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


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
    kubelet_root: Annotated[
        Path,
        option("--kubelet-root", "The kubelet's --root-dir, at the same path as on the host.", metavar="DIR"),
    ] = Path("/var/lib/kubelet"),
    cdi_dir: Annotated[
        Path, option("--cdi-dir", "A folder from which the runtime reads CDI specs.", metavar="DIR")
    ] = Path("/var/run/cdi"),
    kubeconfig: Annotated[
        str | None, option("--kubeconfig", "Not needed in a pod.", also="KUBECONFIG", metavar="FILE")
    ] = None,
    metrics_port: Annotated[
        int,
        option("--metrics-port", "For /healthz, /readyz and /metrics; 0 takes a free one.", min=0, max=65535),
    ] = 9400,
    metrics_address: Annotated[
        str | None, option("--metrics-address", "The address to listen on, if not all.", metavar="IP")
    ] = None,
    rescan_interval: Annotated[
        float, seconds("--rescan-interval", "How often to look at the GPUs unasked.")
    ] = 5,
    driver_timeout: options.DriverTimeout = 10,
    api_timeout: Annotated[
        float, seconds("--api-timeout", "How long a call to the API server may take.")
    ] = 10,
    stall_timeout: Annotated[
        float, seconds("--stall-timeout", "How long work may stall before /healthz fails.")
    ] = 60,
    log_level: Annotated[
        LogLevel, option("--log-level", "What to log.", case_sensitive=False)
    ] = LogLevel.INFO,
) -> None:
    """Publish this node's GPUs and hand them to pods."""
    log_as_json(log_level)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Until the agent has something to clean up.
    # gRPC reads these on import. Its own log is not JSON, and we exec at once after every fork.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    import asyncio

    from gpuyard.kubeletplugin.agent import run
    from gpuyard.kubeletplugin.settings import Settings

    gc.freeze()  # What was imported stays for good; collections need not walk it.
    try:
        settings = Settings(
            node_name=node_name,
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
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, GpuyardError | OSError))
        raise typer.Exit(1) from None
