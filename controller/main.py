"""Puts the controller together and runs it until it is told to stop."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import replace
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web

from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.controller.cache.managed_kinds import OPTIONAL_KINDS
from gpuyard.controller.clusterpolicy.policy_objects import NO_CRD
from gpuyard.controller.clusterpolicy.reconciler import ClusterPolicyReconciler
from gpuyard.controller.config import Installation, Settings
from gpuyard.controller.history.backup.pods import controller_container
from gpuyard.domain.telemetry import Family, Series
from gpuyard.inventory.history.database import Database
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import cancel_and_wait
from gpuyard.kube.leader_election import LeaderElector, LeaseTiming
from gpuyard.runtime import endpoints, metrics
from gpuyard.runtime.events import EventRecorder

log = logging.getLogger(__name__)

_LEADING = Family("gpuyard_controller_leading", "gauge", "1 on the replica that has the Lease.")


async def run(settings: Settings, installation: Installation) -> None:
    async with AsyncExitStack() as stack:
        place = settings.history_url or settings.history_dir
        database = Database(place or Path(stack.enter_context(TemporaryDirectory(prefix="history-"))))
        stack.callback(database.close)
        client = await Client.connect(settings.kubeconfig, settings.api_timeout)
        stack.push_async_callback(client.aclose)
        image = installation.image or await _own_image(client, installation.namespace, settings.pod_name)
        events = EventRecorder(client, {"component": CONTROLLER_NAME})
        reconciler = ClusterPolicyReconciler(
            client, replace(installation, image=image), settings, events, database
        )
        # With a token, since a container that restarts keeps its pod's name.
        identity = f"{settings.pod_name or socket.gethostname()}_{secrets.token_hex(4)}"
        lease = LeaderElector(
            client,
            installation.namespace,
            CONTROLLER_NAME,
            identity,
            LeaseTiming.from_duration(settings.lease_seconds),
        )
        pages = _pages(reconciler, lease, settings.stall_timeout)

        async def lead() -> None:
            async with asyncio.TaskGroup() as work:
                chores = reconciler.loop, *reconciler.side_chores
                for part in (*chores, reconciler.inventory, reconciler.warden, reconciler.lifecycle):
                    work.create_task(part.run())

        async with (
            endpoints.serve(pages, settings.metrics_address, settings.metrics_port),
            endpoints.serve(
                {},
                "127.0.0.1",
                settings.history_port,
                reconciler.inventory.queries,
                name="history",
                setting="--history-port",
            ),
            asyncio.TaskGroup() as group,
        ):
            tasks = [group.create_task(lease.lead(lead)), group.create_task(events.loop.run())]
            tasks.append(group.create_task(reconciler.inventory.prepare()))

            async def stop() -> None:
                log.info("stopping")
                await cancel_and_wait(tasks)
                await lease.release()

            await reconciler.watches.run(stop)


async def _own_image(client: Client, namespace: str, pod_name: str | None) -> str:
    """So that whatever names the controller's image, Kustomize for one, names the agent's too."""
    if not pod_name:
        return f"gpuyard:{version('gpuyard')}"
    return str(controller_container(await client.get(kinds.POD.path(namespace, pod_name)))["image"])


def _pages(
    reconciler: ClusterPolicyReconciler, lease: LeaderElector, patience: float
) -> dict[str, Callable[[], web.Response]]:
    watches, chores = reconciler.watches, [reconciler.loop, *reconciler.inventory.chores]
    chores += [reconciler.warden.loop, reconciler.lifecycle.loop, *reconciler.side_chores]

    def stuck() -> list[str]:
        return endpoints.stalled_loops(chores, patience) + watches.stuck(patience)

    def readyz() -> web.Response:
        observer, problems = reconciler.observer, watches.problems()
        # A failing watch of a peer's kind must not hold up the controller's own rollout.
        failures = stuck() + [f"watch: {text}" for kind, text in problems if kind not in OPTIONAL_KINDS]
        failures += [f"{index.kind.plural}: starting" for index in observer.essential if not index.sync_count]
        failures += [f"lease: {lease.problem}"] if lease.problem else []
        failures += reconciler.inventory.unready()
        if observer.lacks(kinds.CLUSTER_POLICY):
            failures.append(NO_CRD)
        notes = (
            ["leading", *endpoints.failing_loops_without_causes(chores)]
            if lease.is_leader
            else ["standing by"]
        )
        return endpoints.probe_response(
            failures, notes + [f"watch: {t}" for kind, t in problems if kind in OPTIONAL_KINDS]
        )

    def series() -> Iterator[Series]:
        yield _LEADING, {}, int(lease.is_leader)
        yield from reconciler.passes.series()
        if lease.is_leader:
            yield from chain(
                metrics.of_chores("controller", chores),
                reconciler.warden.series(),
                reconciler.lifecycle.series(),
            )
        yield from reconciler.inventory.exports.series()

    return {
        "/healthz": lambda: endpoints.probe_response(stuck()),
        "/readyz": readyz,
        "/metrics": lambda: endpoints.metrics(series()),
    }
