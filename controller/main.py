"""Puts the controller together, and runs it until it is told to stop."""

import asyncio
import logging
import secrets
import signal
import socket
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.controller.config import Installation, Settings
from gpuyard.controller.framework.context import Context
from gpuyard.controller.history.backup.pods import controller_container
from gpuyard.controller.history.reconciler import HistoryReconciler
from gpuyard.controller.probes import Probes
from gpuyard.controller.registry import RECONCILERS
from gpuyard.inventory.history.database import Database
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import cancel_and_wait
from gpuyard.kube.leader_election import LeaderElector, LeaseTiming
from gpuyard.runtime import endpoints
from gpuyard.runtime.events import EventRecorder

log = logging.getLogger(__name__)


async def run(settings: Settings, installation: Installation) -> None:
    async with AsyncExitStack() as stack:
        context = await _make_context(stack, settings, installation)
        for reconciler_class in RECONCILERS:
            context.reconcilers.add(context.get(reconciler_class))
        elector = _make_elector(context)

        pages = Probes(context, elector).pages()
        await stack.enter_async_context(
            endpoints.serve(pages, settings.metrics_address, settings.metrics_port)
        )
        queries = context.get(HistoryReconciler).queries.handlers()
        await stack.enter_async_context(
            endpoints.serve(
                {}, "127.0.0.1", settings.history_port, queries, name="history", setting="--history-port"
            )
        )
        await _run_until_signal(context, elector)


async def _make_context(stack: AsyncExitStack, settings: Settings, installation: Installation) -> Context:
    location = settings.history_url or settings.history_dir
    database = Database(location or Path(stack.enter_context(TemporaryDirectory(prefix="history-"))))
    stack.callback(database.close)
    client = await Client.connect(settings.kubeconfig, settings.api_timeout)
    stack.push_async_callback(client.aclose)
    image = installation.image or await _controller_image(client, installation.namespace, settings.pod_name)
    events = EventRecorder(client, {"component": CONTROLLER_NAME})
    context = Context(client, events, replace(installation, image=image), settings, database)
    stack.push_async_callback(context.agents.aclose)
    return context


async def _controller_image(client: Client, namespace: str, pod_name: str | None) -> str:
    """The agents run the controller's own image, so that a tool such as Kustomize has to set only one."""
    if not pod_name:
        return f"gpuyard:{version('gpuyard')}"
    return controller_container(await client.get(kinds.POD.path(namespace, pod_name)))["image"]


def _make_elector(context: Context) -> LeaderElector:
    settings = context.settings
    # A container that restarts keeps its pod's name, so the identity has a random part too.
    identity = f"{settings.pod_name or socket.gethostname()}_{secrets.token_hex(4)}"
    timing = LeaseTiming.from_duration(settings.lease_seconds)
    return LeaderElector(context.client, context.installation.namespace, CONTROLLER_NAME, identity, timing)


async def _lead(context: Context) -> None:
    # The outage that cost us the Lease may have left kopf's watch hanging. An outdated policy would undo
    # what the other leader has applied meanwhile, and so restart every agent.
    await context.cache.refresh_policies()
    await context.reconcilers.run()


async def _run_until_signal(context: Context, elector: LeaderElector) -> None:
    """An unexpected exception in any task ends the process."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(context.cache.run()),
            group.create_task(context.events.loop.run()),
            group.create_task(elector.lead(partial(_lead, context))),
            *(group.create_task(reconciler.prepare()) for reconciler in context.reconcilers),
        ]
        await stop.wait()
        log.info("stopping")
        await cancel_and_wait(tasks)
        await elector.release()
