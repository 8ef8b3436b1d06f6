"""`make bench`: times both daemons from outside, the agent beside NVIDIA's DRA driver if one is given."""

import json
import os
import shlex
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table

from e2e import (
    bench_controller,
    bench_health,
    bench_inventory,
    bench_kubectl,
    bench_maintenance,
    bench_partitions,
    programs,
)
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
RUNS = 5
CLAIMS = 128
IDLE_SECONDS = 10

Figures = dict[str, float]


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    recorded_peer: float | None
    """The middle of the peer's range on another two-core machine, with its client throttle lifted."""
    share_of_peer: float | None = None
    at_most: float | None = None

    def limit(self, peer: float | None) -> float | None:
        return self.share_of_peer * peer if self.share_of_peer and peer else self.at_most


MEASURES = (
    Measure("prepare_ms", "Prepare one claim, p50 (ms)", 5.6, share_of_peer=0.8),
    Measure("prepare_batch_ms", f"Prepare {GPUS} claims at once, p50 (ms)", 76, share_of_peer=0.4),
    Measure("unprepare_ms", "Unprepare one claim, p50 (ms)", 2.05),
    Measure("start_to_slice_ms", "Start to first slice (ms)", 1100, share_of_peer=2.0),
    Measure("rss_mib", "Resident memory, with children (MiB)", 65, at_most=120),
    Measure("idle_millicores", "Idle CPU, with children (millicores)", 0.25, at_most=5),
    Measure("repair_ms", "Slice back after deletion (ms)", None, at_most=2000),
    Measure("repair_after_kubelet_restart_ms", "Slice back after a kubelet restart (ms)", None, at_most=2000),
    Measure("policy_change_ms", "Policy change to its objects (ms)", None, at_most=1000),
    Measure("idle_writes", "Writes by an idle controller, Lease aside", None, at_most=0),
    Measure("change_ms", "Hardware change to labels and four sinks (ms)", None, at_most=2000),
    Measure("backlog_ms", "10,000 records to PostgreSQL (ms)", None, at_most=2000),
    Measure("find_ms", "Find a GPU among a million rows (ms)", None, at_most=200),
    Measure("history_ms", "One GPU's 500 rows of those (ms)", None, at_most=200),
    Measure("history_mb", "Their size in SQLite (MB)", None),
    Measure("command_ms", "The same as a command, with Python's start (ms)", None),
    Measure("usage_ms", "A month's GPU-hours of 2,000 GPUs (ms)", None),
    Measure("fault_ms", "Xid to tainted slice (ms)", None, at_most=1000),
    Measure("scrape_ms", f"Scrape of {GPUS} GPUs, p50 (ms)", None, at_most=20),
    Measure("monitored_mib", "Memory when scraped and pushing (MiB)", None, at_most=130),
    Measure("monitored_millicores", "CPU when scraped and pushing (millicores)", None, at_most=10),
    Measure("placements_ms", "Start to every MIG placement published (ms)", None, at_most=3000),
    Measure("partition_ms", "Make and prepare a partition, p50 (ms)", None),
    Measure("own_share_ms", "The same less the API server and NVML (ms)", None, at_most=20),
    Measure("engine_ms", "The maintenance engine's own time a node (ms)", None, at_most=1000),
    Measure("help_ms", "kubectl gpu --help (ms)", None, at_most=300),
    *(
        Measure(f"{own}_ms", f"kubectl gpu {own}, 8,000 GPUs (ms)", None, at_most=3000)
        for own in ("status", "free", "explain")
    ),
)


def bench(peer: str | None) -> None:
    programs.THRIFTY.clear()  # Here one cluster runs at a time, and may be large.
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
        for number in range(RUNS):
            for name, start in starters.items():
                print(f"Measuring {name}, run {number + 1} of {RUNS}", flush=True)
                runs[name].append(_measure(cluster, node, f"{name}-{number}", start))
        print("Measuring repairs", flush=True)
        starters["gpuyard"]()
        for figures in runs["gpuyard"]:
            figures |= _measure_repairs(cluster, node)
    for part, module in {
        "controller": bench_controller,
        "inventory": bench_inventory,
        "health": bench_health,
        "partitions": bench_partitions,
        "maintenance": bench_maintenance,
        "plugin": bench_kubectl,
    }.items():
        print(f"Measuring the {part}", flush=True)
        for figures, more in zip(runs["gpuyard"], module.measure(RUNS), strict=True):
            figures |= more
    _report(runs)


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


def _report(runs: dict[str, list[Figures]]) -> None:
    baseline = "measured in this run" if "peer" in runs else "recorded on another machine"
    table = Table(
        "", "gpuyard", "peer", "limit", "", box=None, caption=f"Medians of {RUNS} runs. Peer: {baseline}."
    )
    results = {}
    for measure in MEASURES:
        values = {name: [run[measure.key] for run in own if measure.key in run] for name, own in runs.items()}
        if not values["gpuyard"]:
            continue
        ours = statistics.median(values["gpuyard"])
        peer = statistics.median(values["peer"]) if values.get("peer") else measure.recorded_peer
        limit = measure.limit(peer)
        met = None if limit is None else ours <= limit
        results[measure.key] = {"gpuyard": ours, "peer": peer, "limit": limit, "met": met}
        cells = ("" if value is None else f"{value:.1f}" for value in (ours, peer, limit))
        table.add_row(measure.title, *cells, {None: "", True: "met", False: "MISSED"}[met])
    Console().print(table)
    report = {"baseline": baseline, "cores": os.cpu_count(), "results": results, "runs": runs}
    (programs.PROJECT / "build/bench.json").write_text(json.dumps(report, indent=2) + "\n")
