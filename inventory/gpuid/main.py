"""Runs the serial collector, with its probes and its leader election, until it is told to stop."""

import asyncio
import logging
import signal
import uuid
from contextlib import AsyncExitStack, suppress
from http import HTTPStatus

from gpuyard.api.errors import GpuyardError
from gpuyard.inventory.gpuid.collector import SerialCollector
from gpuyard.inventory.gpuid.settings import GpuidSettings
from gpuyard.inventory.sinks.sink import open_sink
from gpuyard.kube import credentials
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kube.leader_election import LeaderElector
from gpuyard.runtime import endpoints
from gpuyard.runtime.metrics import registry_of
from gpuyard.runtime.threads import call_in_daemon_thread

log = logging.getLogger(__name__)

_API_TIMEOUT_SECONDS = 30


class LeaseLost(GpuyardError):
    """Another replica has become the leader. Like gpuid, this one then exits."""


async def run(settings: GpuidSettings) -> None:
    """Run until SIGTERM or SIGINT. Any GpuyardError other than LeaseLost is a failure to start."""
    serving = asyncio.create_task(_serve(settings))
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, serving.cancel)
    with suppress(asyncio.CancelledError):
        await serving


async def _serve(settings: GpuidSettings) -> None:
    async with AsyncExitStack() as stack:
        client = await Client.connect(
            None if credentials.in_pod() else settings.kubeconfig, _API_TIMEOUT_SECONDS
        )
        stack.push_async_callback(client.aclose)
        sink = await call_in_daemon_thread(open_sink, settings.destination)
        collector = SerialCollector(settings, client, sink)
        registry = registry_of(collector.metrics.collect)
        pages = {
            "/healthz": lambda: endpoints.probe_response([]),
            "/readyz": lambda: endpoints.probe_response([]),
            "/metrics": lambda: endpoints.metrics_response(registry),
        }
        await stack.enter_async_context(endpoints.serve(pages, None, settings.port, setting="SERVER_PORT"))
        await _check_selector(client, settings)
        election = settings.election
        if not election:
            await collector.run()
            return
        identity = f"{election.pod_name}_{uuid.uuid4()}"
        lease = LeaderElector(client, election.namespace, election.name, identity, election.timing)
        stack.push_async_callback(lease.release)
        await lease.lead_once(collector.run)
        raise LeaseLost(f"lost the lease {election.namespace}/{election.name}")


async def _check_selector(client: Client, settings: GpuidSettings) -> None:
    """Have the API server validate the selector. Any other failure may pass, and is retried later."""
    try:
        await client.get(POD.path(settings.namespace), {"labelSelector": settings.selector, "limit": 1})
    except ApiError as error:
        if error.status == HTTPStatus.BAD_REQUEST:
            raise GpuyardError(f"LABEL_SELECTOR is not valid: {error}") from None
