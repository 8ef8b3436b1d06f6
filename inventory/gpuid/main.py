"""Puts the collector together and runs it until it is told to stop."""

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

_API_SECONDS = 30


class LeaseLost(GpuyardError):
    pass


async def run(settings: GpuidSettings) -> None:
    """Any other GpuyardError is a failure to start."""
    serving = asyncio.create_task(_serve(settings))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    with suppress(asyncio.CancelledError):
        await serving


async def _serve(settings: GpuidSettings) -> None:
    async with AsyncExitStack() as stack:
        client = await Client.connect(None if credentials.in_pod() else settings.kubeconfig, _API_SECONDS)
        stack.push_async_callback(client.aclose)
        collector = SerialCollector(
            settings, client, await call_in_daemon_thread(open_sink, settings.destination)
        )
        registry = registry_of(collector.metrics.collect)
        pages = {
            "/healthz": lambda: endpoints.probe_response([]),
            "/readyz": lambda: endpoints.probe_response([]),
            "/metrics": lambda: endpoints.metrics_response(registry),
        }
        await stack.enter_async_context(endpoints.serve(pages, None, settings.port, setting="SERVER_PORT"))
        await _check_selector(client, settings)
        if not (election := settings.election):
            return await collector.run()
        identity = f"{election.pod_name}_{uuid.uuid4()}"
        lease = LeaderElector(client, election.namespace, election.name, identity, election.timing)
        stack.push_async_callback(lease.release)
        await lease.lead_once(collector.run)
        raise LeaseLost(f"lost the lease {election.namespace}/{election.name}")


async def _check_selector(client: Client, settings: GpuidSettings) -> None:
    """The API server is the judge of it. Any other failure may pass, and is retried later."""
    try:
        await client.get(POD.path(settings.namespace), {"labelSelector": settings.selector, "limit": 1})
    except ApiError as error:
        if error.status == HTTPStatus.BAD_REQUEST:
            raise GpuyardError(f"LABEL_SELECTOR is not valid: {error}") from None
