"""The MIG part of `make bench`: publishing every placement, and preparing a partition that must be made."""

import statistics
import time
from collections.abc import Iterator

from e2e.agent import Agent
from e2e.cluster import Cluster
from e2e.kubeapi import SLICES
from e2e.space import why_no_namespaces
from e2e.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

DRIVER = "gpu.nvidia.com"
GPUS = 8

_CLAIMS = 32


def measure(runs: int) -> Iterator[dict[str, float]]:
    with Cluster("DRAPartitionableDevices=true") as cluster:
        node = cluster.add_bare_node("node-0") if why_no_namespaces() else cluster.add_kubelet_node()
        host = SimulatedHost.create(node.folder / "host", models.machine(f"h100:{GPUS}", "bench"))
        for run in range(runs):
            cluster.api.delete(SLICES)
            began = time.perf_counter()
            agent = Agent(node, host.root, cluster.agent_kubeconfig, "--mig-on-demand")
            until("every slice", lambda: len(cluster.api.slices(node.name)) == GPUS)
            published, slices, times = time.perf_counter() - began, cluster.api.slices(node.name), []
            for number in range(_CLAIMS):
                device = slices[number % GPUS]["spec"]["devices"][1 + number % 25]["name"]
                result = {"request": "gpu", "driver": DRIVER, "pool": node.name, "device": device}
                claim = cluster.api.allocate("default", f"claim-{run}-{number}", [result])
                plugin, began = agent.plugin(DRIVER), time.perf_counter()
                if error := plugin.prepare(claim)[claim["uid"]].error:
                    raise GpuyardError(error)
                times.append(time.perf_counter() - began)
                plugin.unprepare(claim)
            agent.process.stop()
            yield {"placements_ms": published * 1e3, "partition_ms": statistics.median(times) * 1e3}
