"""Builds a large fleet of Nodes with no kubelet, each with copies of what one real agent has published."""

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
# A node's claims have the GPUs between these indexes, so its last GPU stays free.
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
        until("its GPUs", lambda: sum("status" in item for item in api.get(PHYSICAL_GPUS)["items"]) == GPUS)
        self._objects = json.dumps(
            [until("its slice", lambda: api.slices(_MODEL))[0], *api.get(PHYSICAL_GPUS)["items"]]
        )
        agent.process.stop()
        journal = JournalStore(node.kubelet_root / "plugins/gpuyard.dev" / FILE_NAME, _MODEL)
        self._page = json.dumps(journal.read("", 0, 0))
        for path in (PHYSICAL_GPUS, SLICES, f"/api/v1/nodes/{_MODEL}"):
            api.delete(path)

    def add(self, number: int, port: int = 1, **status: str) -> None:
        """Add node-NUMBER, whose journal is said to be at `port`. `status` is added to its PhysicalGPUs."""
        api = self._api
        name = f"node-{number}"
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}
        ready["addresses"] = [{"type": "InternalIP", "address": "127.0.0.1"}]
        metadata = {"name": name, "labels": {"kubernetes.io/os": "linux"}}
        api.create(
            "/api/v1/nodes",
            {"metadata": metadata, "status": {"capacity": _ROOM, "allocatable": _ROOM} | ready},
        )
        published, *gpus = json.loads(_for_node(number, self._objects))
        api.create(SLICES, _without_server_fields(published))
        for gpu in gpus:
            gpu["metadata"]["annotations"][PORT_ANNOTATION] = str(port)
            created = api.create(PHYSICAL_GPUS, _without_server_fields(gpu) | {"status": {}})
            path = f"{PHYSICAL_GPUS}/{created['metadata']['name']}"
            api.patch(f"{path}/status", {"status": gpu["status"] | status})
        results = [
            {"request": "gpu", "driver": DRIVER, "pool": name, "device": item["name"]}
            for item in published["spec"]["devices"]
        ]
        for first, end in pairwise(_CLAIMS):
            api.allocate("default", f"{name}-{first}", results[first:end])

    def page(self, number: int) -> Json:
        """Return the node's whole journal as one page."""
        return dict(json.loads(_for_node(number, self._page)))


def _for_node(number: int, model: str) -> str:
    """Give the model node's JSON the name, UUIDs and serials of node-NUMBER."""
    return (
        model.replace(_MODEL, f"node-{number}")
        .replace('"GPU-', f'"GPU-{number}')
        .replace('"165', f'"{number}')
    )


def _without_server_fields(item: Json) -> Json:
    return item | {
        "metadata": {k: v for k, v in item["metadata"].items() if k in ("name", "labels", "annotations")}
    }
