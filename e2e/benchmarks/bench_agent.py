"""The part `agent`: start time, prepare, memory and slice repair, beside NVIDIA's DRA driver if given."""

import os
import shlex
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from e2e.sandbox import programs
from e2e.sandbox.agent import Agent
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.dra_client import DraClient
from e2e.sandbox.kubeapi import SLICES
from e2e.sandbox.nodes import KubeletNode, Node
from e2e.sandbox.process_usage import cpu_ms, rss_mib
from e2e.sandbox.processes import Process
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.api.labels import MANAGED_BY

DRIVER = "gpu.nvidia.com"
GPUS = 8
CLAIMS = 128
IDLE_SECONDS = 30
"""Long enough for everything that an idle agent does periodically."""

_SETTLING_SECONDS = 2
_TURN = 16
"""The number of claims that one driver prepares before the other has its turn."""

Figures = dict[str, float]


@dataclass(frozen=True)
class _Driver:
    node: Node
    start: Callable[[], Process]


def measure(count: int, peer: str | None) -> dict[str, list[Figures]]:
    with Cluster() as cluster:
        ours = _ours(cluster)
        drivers = {"gpuyard": ours}
        if peer:
            drivers["peer"] = _peer(cluster, peer)
        runs: dict[str, list[Figures]] = {name: [] for name in drivers}
        for number in range(count):
            print(f"Measuring {' and '.join(drivers)}, run {number + 1} of {count}", flush=True)
            for name, figures in _measure_once(cluster, drivers, number).items():
                runs[name].append(figures)
        print("Measuring repairs", flush=True)
        ours.start()
        for figures in runs["gpuyard"]:
            figures |= _measure_repairs(cluster, ours.node)
    return runs


def _ours(cluster: Cluster) -> _Driver:
    node = cluster.add_node("node-0")
    host = node.folder / "host"
    programs.run(GPUYARD, "simulate", "create", host, "--gpus", f"h100:{GPUS}")
    # Both get an administrator's credentials, since the peer needs more than our role allows.
    return _Driver(node, lambda: Agent(node, host, cluster.kubeconfig).process)


def peer_environment(cluster: Cluster, node: Node) -> dict[str, str]:
    paths = {"KUBECONFIG": cluster.kubeconfig, "KUBELET_ROOT": node.kubelet_root, "CDI_DIR": node.cdi_dir}
    return {"NODE_NAME": node.name} | {name: str(path) for name, path in paths.items()}


def _peer(cluster: Cluster, command: str) -> _Driver:
    node = cluster.add_node("node-1")
    env = peer_environment(cluster, node)
    return _Driver(node, lambda: node.space.start("peer", *shlex.split(command), env=env))


def _measure_repairs(cluster: Cluster, node: Node) -> Figures:
    until("our slice", lambda: _our_slice(cluster, node))
    figures = {"repair_ms": _gap_ms(cluster, node, lambda: cluster.api.delete(SLICES))}
    if isinstance(node, KubeletNode):
        node.kubelet.stop()
        figures["repair_after_kubelet_restart_ms"] = _gap_ms(cluster, node, node.start_kubelet)
    return figures


def _gap_ms(cluster: Cluster, node: Node, remove_slice: Callable[[], None]) -> float:
    """Measure from the last sight of the old slice to the first of the new one, which never understates."""
    old = _our_slice(cluster, node)
    last_seen = time.perf_counter()
    remove_slice()

    def replaced() -> bool:
        nonlocal last_seen
        asked = time.perf_counter()
        uid = _our_slice(cluster, node)
        last_seen = asked if uid == old else last_seen
        return uid not in (old, None)

    until("a new slice", replaced, longest_pause=0.02)
    return (time.perf_counter() - last_seen) * 1e3


def _our_slice(cluster: Cluster, node: Node) -> str | None:
    """Return the UID of the node's slice that our agent has published."""
    ours = (
        item["metadata"]
        for item in cluster.api.slices(node.name)
        if item["metadata"].get("labels") == MANAGED_BY
    )
    return next((metadata["uid"] for metadata in ours), None)


def _measure_once(cluster: Cluster, drivers: Mapping[str, _Driver], number: int) -> dict[str, Figures]:
    cluster.api.delete(SLICES)
    with ExitStack() as stack:
        runs = {name: _Run(cluster, driver, f"{name}-{number}", stack) for name, driver in drivers.items()}
        # A shared machine's speed changes from one second to the next, so the drivers take short turns.
        for size in (1, GPUS):
            for first in range(0, CLAIMS, _TURN):
                for run in runs.values():
                    run.take_turn(first, size)
        time.sleep(_SETTLING_SECONDS)
        before = {name: cpu_ms(run.pid) for name, run in runs.items()}
        time.sleep(IDLE_SECONDS)
        return {
            name: run.figures() | {"idle_millicores": (cpu_ms(run.pid) - before[name]) / IDLE_SECONDS}
            for name, run in runs.items()
        }


class _Run:
    """One start of one driver, with claims allocated on its node."""

    def __init__(self, cluster: Cluster, driver: _Driver, namespace: str, stack: ExitStack) -> None:
        node = driver.node
        cluster.api.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
        began = time.perf_counter()
        process = driver.start()
        stack.callback(process.stop)
        self.pid = process.pid
        slices = until("a slice", lambda: cluster.api.slices(node.name), longest_pause=0.02)
        self._seconds = defaultdict(list, start_to_slice_ms=[time.perf_counter() - began])
        devices = [device["name"] for item in slices for device in item["spec"]["devices"]]
        if len(devices) != GPUS:
            raise GpuyardError(f"{namespace} published {len(devices)} devices, not {GPUS}")
        result = {"request": "gpu", "driver": DRIVER, "pool": node.name}
        self._claims = [
            cluster.api.allocate(namespace, f"claim-{n}", [result | {"device": devices[n % GPUS]}])
            for n in range(CLAIMS)
        ]
        sockets = (node.kubelet_root / "plugins" / DRIVER).glob("*.sock")
        self._plugin = DraClient(max(sockets, key=os.path.getmtime))

    def take_turn(self, first: int, size: int) -> None:
        for start in range(first, first + _TURN, size):
            batch = self._claims[start : start + size]
            began = time.perf_counter()
            prepared = self._plugin.prepare(*batch)
            middle = time.perf_counter()
            unprepared = self._plugin.unprepare(*batch)
            ended = time.perf_counter()
            for uid in (claim["uid"] for claim in batch):
                if not prepared[uid].devices or unprepared[uid].error:
                    raise GpuyardError(f"a call failed: {prepared[uid].error or unprepared[uid].error}")
            kind = "" if size == 1 else "_batch"
            self._seconds[f"prepare{kind}_ms"].append(middle - began)
            self._seconds[f"unprepare{kind}_ms"].append(ended - middle)

    def figures(self) -> Figures:
        times = {key: statistics.median(seconds) * 1e3 for key, seconds in self._seconds.items()}
        return times | {"rss_mib": rss_mib(self.pid)}
