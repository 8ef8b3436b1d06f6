"""The part `partitions`: publishing every MIG placement, and preparing a partition that must be created."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from e2e.sandbox.agent import Agent
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.kubeapi import SLICES, claims
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.domain.partitioning import PartitionChange
from gpuyard.domain.partitions.geometry import placements
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.backend import NvidiaBackend
from gpuyard.vendors.nvidia.hardware.driver.installation import find_driver
from gpuyard.vendors.nvidia.hardware.nvml.worker import Worker

DRIVER = "gpu.nvidia.com"
GPUS = 8

_CLAIMS = 25
# This pause lets the agent finish writing its records of the previous partition.
_SETTLE_SECONDS = 0.6


def measure(runs: int) -> Iterator[dict[str, float]]:
    with Cluster("DRAPartitionableDevices=true") as cluster:
        node = cluster.add_node("node-0")
        host = SimulatedHost.create(node.folder / "host", models.machine(f"h100:{GPUS}", "bench"))
        for run in range(runs):
            cluster.api.delete(SLICES)
            began = time.perf_counter()
            agent = Agent(node, host.root, cluster.agent_kubeconfig, "--mig-on-demand")
            until("every slice", lambda: len(cluster.api.slices(node.name)) == GPUS, longest_pause=0.1)
            published = time.perf_counter() - began
            slices = cluster.api.slices(node.name)
            times = []
            gets = []
            for number in range(_CLAIMS):
                device = slices[number % GPUS]["spec"]["devices"][1 + number % 25]["name"]
                result = {"request": "gpu", "driver": DRIVER, "pool": node.name, "device": device}
                claim = cluster.api.allocate("default", f"claim-{run}-{number}", [result])
                plugin = agent.plugin(DRIVER)
                began = time.perf_counter()
                if error := plugin.prepare(claim)[claim["uid"]].error:
                    raise GpuyardError(error)
                times.append(time.perf_counter() - began)
                plugin.unprepare(claim)
                time.sleep(_SETTLE_SECONDS)
                began = time.perf_counter()
                cluster.api.get(f"{claims('default')}/{claim['name']}")
                gets.append(time.perf_counter() - began)
            agent.process.stop()
            whole = statistics.median(times)
            agent_part = whole - statistics.median(gets) - asyncio.run(_driver_seconds(host.root))
            yield {
                "placements_ms": published * 1e3,
                "partition_ms": whole * 1e3,
                "own_share_ms": agent_part * 1e3,
            }


async def _driver_seconds(root: Path) -> float:
    """Measure the NVML calls of one such prepare, with no agent around them."""
    host = Host(root)
    backend = NvidiaBackend(host)
    times = []
    gpu = (await backend.scan())[0]
    assert gpu.partitioning
    worker = Worker(host, find_driver(host).nvml, {}, {})
    await worker.open()
    for partition in placements(gpu.partitioning.profiles):
        began = time.perf_counter()
        await worker.read(gpu.address, urgent=True, measuring=False, walking=True)
        await worker.change(gpu.address, PartitionChange((), True, [partition]))
        await worker.read(gpu.address, urgent=True, measuring=False, walking=True)
        times.append(time.perf_counter() - began)
        made = (await backend.repartition(gpu, PartitionChange()))[0]
        await backend.repartition(gpu, PartitionChange(made.partitions, enabled=False))
    await worker.stop()
    await backend.close()
    return statistics.median(times)
