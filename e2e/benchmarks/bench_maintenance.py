"""The maintenance part of `make bench`: the state machine on a real API server, with instant steps."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing
from typing import cast

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.controller import ACCOUNT
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.disruption.budget import DisruptionBudget
from gpuyard.controller.maintenance.rollout import NodeTask, Rollout, RolloutStrategy
from gpuyard.controller.maintenance.snapshot import EMPTY_STATE
from gpuyard.controller.maintenance.state_machine import MaintenanceStateMachine
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE
from gpuyard.runtime.events import EventRecorder

NODES = 100


class _NoEvents:
    def normal(self, *_: object) -> None:
        """Events are sent in the background, and are not what is measured."""


class _Ready:
    async def run_step(self, node: str, active: ActiveMaintenance, rollout: Rollout) -> str | None:
        return None

    async def act(self, node: str, active: ActiveMaintenance) -> str | None:
        return None

    async def start_blocker(self, node: str, rollout: Rollout) -> str | None:
        return None

    async def unfinished_job(self, node: str) -> str | None:
        return None

    def expected_gpus(self, node: str, vendor: str) -> list[str]:
        return []

    def passed_validation(self, node: str, vendor: str) -> bool:
        return True


def measure(runs: int) -> Iterator[dict[str, float]]:
    with Cluster(blank=True) as cluster, cluster.space.network():
        cluster.install_chart("--set=controller.replicas=0", "--set=policy.create=false")
        status = {"conditions": [{"type": "Ready", "status": "True"}]}
        for number in range(NODES):
            cluster.api.create("/api/v1/nodes", {"metadata": {"name": f"node-{number}"}, "status": status})
        kubeconfig = cluster.write_kubeconfig(ACCOUNT, cluster.token(ACCOUNT))
        for run in range(runs):
            yield {"engine_ms": asyncio.run(_roll(str(kubeconfig), str(run))) / NODES * 1e3}


async def _roll(kubeconfig: str, revision: str) -> float:
    async with aclosing(await Client.connect(kubeconfig, 10)) as client:
        steps = _Ready()
        began = time.perf_counter()
        engine = MaintenanceStateMachine(
            client, DisruptionBudget(client, "gpuyard"), cast(EventRecorder, _NoEvents()), lambda _: None
        )
        while True:
            nodes = {
                node.name: node
                for node in map(NodeView.from_object, await client.list_or_none(NODE.path()) or ())
            }
            await engine.refresh(nodes)
            left = [
                name for name in nodes if not engine.states.get(name, EMPTY_STATE).outcome("bench", revision)
            ]
            if not left:
                return time.perf_counter() - began
            tasks = dict.fromkeys(left, NodeTask(["slot"]))
            await engine.advance(
                [Rollout("bench", revision, "nvidia", RolloutStrategy(), tasks, steps.act)], nodes, 1, steps
            )
