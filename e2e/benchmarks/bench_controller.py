"""The part `controller`: how soon a policy change takes effect, and what an idle controller writes."""

import json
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
        # The short resync interval makes sure that the idle time includes several reconciles.
        Controller(cluster, "--resync-interval=2").wait_ready()
        until("every GPU to be counted", lambda: cluster.api.get(_POLICY)["status"].get("gpus") == NODES * 8)
        for number in range(runs):
            change_ms = _change_ms(cluster.api, ["nvidia", "intel"] if number % 2 else ["nvidia"])
            until("the last write", lambda: not cluster.audit.count_writes(ACCOUNT, 1))
            yield {
                "policy_change_ms": change_ms,
                "idle_writes": cluster.audit.count_writes(ACCOUNT, IDLE_SECONDS),
            }


def _add_node(api: KubeApi, name: str) -> None:
    """Add a Node with a slice. It has no label, so it gets no agent pod, which could never start."""
    api.create("/api/v1/nodes", {"metadata": {"name": name}})
    devices = [{"name": f"gpu-{n}", "attributes": {"type": {"string": "gpu"}}} for n in range(8)]
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": name, "pool": pool, "devices": devices}
    api.create(SLICES, {"metadata": {"name": name}, "spec": spec})


def _change_ms(api: KubeApi, vendors: list[str]) -> float:
    """Change the policy's vendors, and measure until the DaemonSet, the classes and the status show it."""
    listed = json.dumps(sorted(vendors), separators=(",", ":"))
    began = time.perf_counter()
    generation = api.patch(_POLICY, {"spec": {"vendors": vendors}})["metadata"]["generation"]

    def has_taken_effect() -> bool:
        return (
            api.get(_POLICY)["status"]["observedGeneration"] == generation
            and api.exists(f"{CLASSES}/gpu.intel.com") == ("intel" in vendors)
            and f'"vendors":{listed}' in str(api.get(AGENTS)["spec"])
        )

    until("the change", has_taken_effect, longest_pause=0.01)
    return (time.perf_counter() - began) * 1e3
