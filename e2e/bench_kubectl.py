"""The plugin's part of `make bench`: its commands, from Python's start to their end, on 8,000 GPUs."""

import json
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

from e2e import programs
from e2e.agent import Agent
from e2e.cluster import Cluster
from e2e.daemon import GPUYARD
from e2e.kubeapi import PHYSICAL, SLICES, Json, KubeApi, claims, pods
from e2e.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

NODES, GPUS = 1000, 8
DRIVER = "gpu.nvidia.com"

_MODEL = "node-model"
# Where each of a node's claims begins. Its last GPU stays free.
_CLAIMS = (0, 4, 5, 6, 7)
_COMMANDS = {
    "help_ms": ("--help", "Commands:"),
    "status_ms": ("status", "8,000 GPUs"),
    "free_ms": ("free", "7000"),
    "explain_ms": ("explain waiting", "at most 1 on any node"),
}


def measure(runs: int) -> Iterator[dict[str, float]]:
    with Cluster() as cluster, cluster.space.network():
        fill(cluster)
        for _ in range(runs):
            yield {key: _run_ms(cluster, *command) for key, command in _COMMANDS.items()}


def fill(cluster: Cluster) -> None:
    """With copies of what a real agent has published."""
    api, node = cluster.api, cluster.add_bare_node(_MODEL)
    host = SimulatedHost.create(node.folder / "host", models.machine(f"h100:{GPUS}", "bench"))
    agent = Agent(node, host.root, cluster.agent_kubeconfig)
    until("its GPUs", lambda: sum("status" in own for own in api.get(PHYSICAL)["items"]) == GPUS)
    model = json.dumps([until("its slice", lambda: api.slices(_MODEL))[0], *api.get(PHYSICAL)["items"]])
    agent.process.stop()
    for path in (PHYSICAL, SLICES, f"/api/v1/nodes/{_MODEL}"):
        api.delete(path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(_add_node, api, model), range(NODES)))
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER, "count": 4}}
    api.create(
        claims("default"), {"metadata": {"name": "waiting"}, "spec": {"devices": {"requests": [request]}}}
    )
    spec = {
        "containers": [{"name": "main", "image": "none"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": "waiting"}],
    }
    api.create(pods("default"), {"metadata": {"name": "waiting"}, "spec": spec})
    until(
        "the scheduler",
        lambda: "Unschedulable" in str(api.get(f"{pods('default')}/waiting")["status"]),
        600,
        1,
    )


def _add_node(api: KubeApi, model: str, number: int) -> None:
    name, room = f"node-{number}", {"cpu": "8", "pods": "110"}
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    api.create("/api/v1/nodes", {"metadata": {"name": name}, "status": status})
    published, *cards = json.loads(model.replace(_MODEL, name).replace('"GPU-', f'"GPU-{number}'))
    api.create(SLICES, _new(published))
    for card in cards:
        path = f"{PHYSICAL}/{api.create(PHYSICAL, _new(card) | {'status': {}})['metadata']['name']}"
        api.patch(f"{path}/status", {"status": card["status"] | {"phase": "Ready"}})
    results = [
        {"request": "gpu", "driver": DRIVER, "pool": name, "device": own["name"]}
        for own in published["spec"]["devices"]
    ]
    for first, end in pairwise(_CLAIMS):
        api.allocate("default", f"{name}-{first}", results[first:end])


def _new(item: Json) -> Json:
    return item | {
        "metadata": {k: v for k, v in item["metadata"].items() if k in ("name", "labels", "annotations")}
    }


def _run_ms(cluster: Cluster, words: str, expected: str) -> float:
    env, began = programs.environment() | {"KUBECONFIG": str(cluster.kubeconfig)}, time.perf_counter()
    done = subprocess.run(
        [GPUYARD.with_name("kubectl-gpu"), *words.split()], env=env, capture_output=True, text=True
    )
    if expected not in done.stdout:
        raise GpuyardError(f"kubectl gpu {words} said: {done.stdout}{done.stderr}")
    return (time.perf_counter() - began) * 1e3
