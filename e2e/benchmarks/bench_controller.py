"""The controller's part of `make bench`: how soon a change lands, and what it writes when idle."""

import time
from collections.abc import Iterator

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.controller import ACCOUNT, Controller
from e2e.sandbox.kubeapi import AGENTS, CLASSES, POLICIES, SLICES, KubeApi
from e2e.sandbox.waiting import until

NODES = 100
IDLE_SECONDS = 10

_POLICY = f"{POLICIES}/default"


def measure(runs: int) -> Iterator[dict[str, float]]:
    with Cluster(blank=True) as cluster:
        cluster.install_chart("--set=controller.replicas=0")
        for number in range(NODES):
            _add_node(cluster.api, f"node-{number}")
        # It looks often, so that the idle time has passes in it.
        Controller(cluster, "--resync-interval=2").wait_ready()
        until("every GPU to be counted", lambda: cluster.api.get(_POLICY)["status"].get("gpus") == NODES * 8)
        for number in range(runs):
            landed = _change_ms(cluster.api, ["nvidia", "intel"][: 1 + number % 2])
            until("the last write", lambda: not cluster.audit.count_writes(ACCOUNT, 1))
            yield {
                "policy_change_ms": landed,
                "idle_writes": cluster.audit.count_writes(ACCOUNT, IDLE_SECONDS),
            }


def _add_node(api: KubeApi, name: str) -> None:
    """With no label, so that it gets no pod that could never start."""
    api.create("/api/v1/nodes", {"metadata": {"name": name}})
    devices = [{"name": f"gpu-{n}", "attributes": {"type": {"string": "gpu"}}} for n in range(8)]
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": name, "pool": pool, "devices": devices}
    api.create(SLICES, {"metadata": {"name": name}, "spec": spec})


def _change_ms(api: KubeApi, vendors: list[str]) -> float:
    """Until the DaemonSet, the classes and the status all show it."""
    began = time.perf_counter()
    generation = api.patch(_POLICY, {"spec": {"vendors": vendors}})["metadata"]["generation"]

    def landed() -> bool:
        return (
            api.get(_POLICY)["status"]["observedGeneration"] == generation
            and api.exists(f"{CLASSES}/gpu.intel.com") == ("intel" in vendors)
            and f"--vendors={','.join(sorted(vendors))}'" in str(api.get(AGENTS)["spec"])
        )

    until("the change", landed, longest_pause=0.01)
    return (time.perf_counter() - began) * 1e3
