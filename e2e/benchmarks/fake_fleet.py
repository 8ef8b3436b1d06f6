"""A fleet of Nodes with no kubelet, each with copies of what a real agent has published for one."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from e2e.sandbox.agent import Agent
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.kubeapi import PHYSICAL_GPUS, SLICES
from e2e.sandbox.waiting import until
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import PORT_ANNOTATION
from gpuyard.kubeletplugin.journal.store import FILE_NAME, JournalStore
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

GPUS = 8
DRIVER = "gpu.nvidia.com"

_MODEL = "node-model"
# Where each of a node's claims begins. Its last GPU stays free.
_CLAIMS = (0, 4, 5, 6, 7)
_ROOM = {"cpu": "8", "memory": "64Gi", "pods": "1000"}


def run_in_threads(work: Callable[[int], object], numbers: Iterable[int]) -> None:
    with ThreadPoolExecutor(4) as pool:
        for _ in pool.map(work, numbers):
            pass


class FakeFleet:
    def __init__(self, cluster: Cluster) -> None:
        self._api = api = cluster.api
        node = cluster.add_bare_node(_MODEL)
        host = SimulatedHost.create(node.folder / "host", models.machine(f"h100:{GPUS}", "bench"))
        agent = Agent(node, host.root, cluster.kubeconfig)
        until("its GPUs", lambda: sum("status" in own for own in api.get(PHYSICAL_GPUS)["items"]) == GPUS)
        self._objects = json.dumps(
            [until("its slice", lambda: api.slices(_MODEL))[0], *api.get(PHYSICAL_GPUS)["items"]]
        )
        agent.process.stop()
        journal = JournalStore(node.kubelet_root / "plugins/gpuyard.dev" / FILE_NAME, _MODEL)
        self._page = json.dumps(journal.read("", 0, 0))
        for path in (PHYSICAL_GPUS, SLICES, f"/api/v1/nodes/{_MODEL}"):
            api.delete(path)

    def add(self, number: int, port: int = 1, **status: str) -> None:
        """Its journal is said to be at that port of loopback. `status` is added to its PhysicalGPUs'."""
        api = self._api
        name = f"node-{number}"
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}
        ready["addresses"] = [{"type": "InternalIP", "address": "127.0.0.1"}]
        metadata = {"name": name, "labels": {"kubernetes.io/os": "linux"}}
        api.create(
            "/api/v1/nodes",
            {"metadata": metadata, "status": {"capacity": _ROOM, "allocatable": _ROOM} | ready},
        )
        published, *cards = json.loads(_of(number, self._objects))
        api.create(SLICES, _new(published))
        for card in cards:
            card["metadata"]["annotations"][PORT_ANNOTATION] = str(port)
            created = api.create(PHYSICAL_GPUS, _new(card) | {"status": {}})
            path = f"{PHYSICAL_GPUS}/{created['metadata']['name']}"
            api.patch(f"{path}/status", {"status": card["status"] | status})
        results = [
            {"request": "gpu", "driver": DRIVER, "pool": name, "device": own["name"]}
            for own in published["spec"]["devices"]
        ]
        for first, end in pairwise(_CLAIMS):
            api.allocate("default", f"{name}-{first}", results[first:end])

    def page(self, number: int) -> Json:
        """All of its journal."""
        return dict(json.loads(_of(number, self._page)))


def _of(number: int, model: str) -> str:
    return (
        model.replace(_MODEL, f"node-{number}")
        .replace('"GPU-', f'"GPU-{number}')
        .replace('"165', f'"{number}')
    )


def _new(item: Json) -> Json:
    return item | {
        "metadata": {k: v for k, v in item["metadata"].items() if k in ("name", "labels", "annotations")}
    }
