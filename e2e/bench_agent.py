"""The agent's part of `make bench`, beside NVIDIA's DRA driver if one is given."""

import os
import shlex
import statistics
import time
from collections.abc import Callable, Sequence

from e2e import programs
from e2e.agent import Agent
from e2e.cluster import Cluster
from e2e.daemon import GPUYARD
from e2e.footprint import cpu_ms, rss_mib
from e2e.kubeapi import SLICES, Json
from e2e.nodes import KubeletNode, Node
from e2e.plugin import Plugin
from e2e.space import Process, why_no_namespaces
from e2e.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.api.labels import MANAGED_BY

DRIVER = "gpu.nvidia.com"
GPUS = 8
CLAIMS = 128
IDLE_SECONDS = 30
"""One round of all that an idle agent does."""

_SETTLING_SECONDS = 2

Figures = dict[str, float]


def measure(count: int, peer: str | None) -> dict[str, list[Figures]]:
    with Cluster() as cluster:
        node = cluster.add_bare_node("node-0") if why_no_namespaces() else cluster.add_kubelet_node()
        host = node.folder / "host"
        programs.run(GPUYARD, "simulate", "create", host, "--gpus", f"h100:{GPUS}")
        # Both get an administrator's credentials, since the peer needs more than our role allows.
        starters = {"gpuyard": lambda: Agent(node, host, cluster.kubeconfig).process}
        if peer:
            paths = {
                "KUBECONFIG": cluster.kubeconfig,
                "KUBELET_ROOT": node.kubelet_root,
                "CDI_DIR": node.cdi_dir,
            }
            env = {"NODE_NAME": node.name} | {name: str(path) for name, path in paths.items()}
            starters["peer"] = lambda: node.space.start("peer", *shlex.split(peer), env=env)
        runs: dict[str, list[Figures]] = {name: [] for name in starters}
        for number in range(count):
            for name, start in starters.items():
                print(f"Measuring {name}, run {number + 1} of {count}", flush=True)
                runs[name].append(_measure(cluster, node, f"{name}-{number}", start))
        print("Measuring repairs", flush=True)
        starters["gpuyard"]()
        for figures in runs["gpuyard"]:
            figures |= _measure_repairs(cluster, node)
    return runs


def _measure_repairs(cluster: Cluster, node: Node) -> Figures:
    until("our slice", lambda: _our_slice(cluster, node))
    figures = {"repair_ms": _gap_ms(cluster, node, lambda: cluster.api.delete(SLICES))}
    if isinstance(node, KubeletNode):
        node.kubelet.stop()
        figures["repair_after_kubelet_restart_ms"] = _gap_ms(cluster, node, node.start_kubelet)
    return figures


def _gap_ms(cluster: Cluster, node: Node, wipe: Callable[[], None]) -> float:
    """From the last sight of the old slice to the first of the new one, so never too short."""
    old, last_seen = _our_slice(cluster, node), time.perf_counter()
    wipe()

    def replaced() -> bool:
        nonlocal last_seen
        asked, uid = time.perf_counter(), _our_slice(cluster, node)
        last_seen = asked if uid == old else last_seen
        return uid not in (old, None)

    until("a new slice", replaced, longest_pause=0.02)
    return (time.perf_counter() - last_seen) * 1e3


def _our_slice(cluster: Cluster, node: Node) -> str | None:
    ours = (
        item["metadata"]
        for item in cluster.api.slices(node.name)
        if item["metadata"].get("labels") == MANAGED_BY
    )
    return next((metadata["uid"] for metadata in ours), None)


def _measure(cluster: Cluster, node: Node, namespace: str, start: Callable[[], Process]) -> Figures:
    cluster.api.delete(SLICES)
    cluster.api.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
    began = time.perf_counter()
    process = start()
    try:
        slices = until("a slice", lambda: cluster.api.slices(node.name), longest_pause=0.02)
        figures = {"start_to_slice_ms": (time.perf_counter() - began) * 1e3}
        devices = [device["name"] for item in slices for device in item["spec"]["devices"]]
        if len(devices) != GPUS:
            raise GpuyardError(f"{namespace} published {len(devices)} devices, not {GPUS}")
        result = {"request": "gpu", "driver": DRIVER, "pool": node.name}
        claims = [
            cluster.api.allocate(namespace, f"claim-{n}", [result | {"device": devices[n % GPUS]}])
            for n in range(CLAIMS)
        ]
        plugin = Plugin(max((node.kubelet_root / "plugins" / DRIVER).glob("*.sock"), key=os.path.getmtime))
        figures["prepare_ms"], figures["unprepare_ms"] = _time_calls(plugin, claims, 1)
        figures["prepare_batch_ms"], _ = _time_calls(plugin, claims, GPUS)
        time.sleep(_SETTLING_SECONDS)
        before = cpu_ms(process.pid)
        time.sleep(IDLE_SECONDS)
        figures["idle_millicores"] = (cpu_ms(process.pid) - before) / IDLE_SECONDS
        return figures | {"rss_mib": rss_mib(process.pid)}
    finally:
        process.stop()


def _time_calls(plugin: Plugin, claims: Sequence[Json], size: int) -> tuple[float, float]:
    prepares, unprepares = [], []
    for start in range(0, len(claims), size):
        batch, began = claims[start : start + size], time.perf_counter()
        prepared, middle = plugin.prepare(*batch), time.perf_counter()
        unprepared, ended = plugin.unprepare(*batch), time.perf_counter()
        for uid in (claim["uid"] for claim in batch):
            if not prepared[uid].devices or unprepared[uid].error:
                raise GpuyardError(f"a call failed: {prepared[uid].error or unprepared[uid].error}")
        prepares.append(middle - began)
        unprepares.append(ended - middle)
    return statistics.median(prepares) * 1e3, statistics.median(unprepares) * 1e3
