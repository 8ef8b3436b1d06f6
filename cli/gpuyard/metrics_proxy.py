"""`gpuyard metrics-proxy`: the sidecar that guards the pod names in a vendor exporter's metrics."""

from typing import Annotated

from gpuyard.cli import options
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.options import option


def metrics_proxy(
    exporter_port: Annotated[
        int,
        option(
            "--exporter-port",
            "Scrape the exporter on this port of the loopback address.",
            metavar="PORT",
            min=1,
            max=65535,
        ),
    ],
    metrics_port: options.MetricsPort = 9400,
    metrics_address: options.MetricsAddress = None,
    kubeconfig: options.Kubeconfig = None,
    api_timeout: options.ApiTimeout = 10,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Serve an exporter's metrics, and show pod names only to callers that Kubernetes authorizes."""
    import asyncio

    from gpuyard.runtime.metrics_proxy import run

    with json_logging(log_level):
        asyncio.run(run(exporter_port, metrics_address, metrics_port, kubeconfig, api_timeout))
