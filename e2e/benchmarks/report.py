"""Runs the parts of `make bench`, prints their figures beside their limits, and writes build/bench.json."""

import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table

from e2e.benchmarks import (
    bench_agent,
    bench_controller,
    bench_health,
    bench_inventory,
    bench_kubectl,
    bench_load,
    bench_maintenance,
    bench_partitions,
    bench_pod_start,
    bench_scale,
)
from e2e.benchmarks.bench_agent import GPUS, Figures
from e2e.sandbox import programs
from gpuyard.api.errors import GpuyardError

RUNS = 5


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    recorded_peer: float | None
    """The figure of NVIDIA's DRA driver on another two-core machine, with its client throttle lifted."""
    share_of_peer: float | None = None
    """The limit as a multiple of the peer's figure. Without this, the limit is `at_most`."""
    at_most: float | None = None

    def limit(self, peer: float | None) -> float | None:
        return self.share_of_peer * peer if self.share_of_peer and peer else self.at_most


MEASURES = (
    Measure("prepare_ms", "Prepare one claim, p50 (ms)", 5.6, share_of_peer=0.8),
    Measure("prepare_batch_ms", f"Prepare {GPUS} claims at once, p50 (ms)", 76, share_of_peer=0.4),
    Measure("unprepare_ms", "Unprepare one claim, p50 (ms)", 2.05),
    Measure("plain_pod_ms", "A pod with no GPU, to its first instruction (ms)", None),
    Measure("gpu_pod_ms", "What a GPU adds to a pod's start (ms)", 130, share_of_peer=1.0),
    Measure("start_to_slice_ms", "Start to first slice (ms)", 1100, share_of_peer=2.0),
    Measure("rss_mib", "Resident memory, with children (MiB)", 65, at_most=120),
    Measure("idle_millicores", "Idle CPU, with children (millicores)", 0.25, at_most=5),
    Measure("repair_ms", "Slice back after deletion (ms)", None, at_most=2000),
    Measure("repair_after_kubelet_restart_ms", "Slice back after a kubelet restart (ms)", None, at_most=2000),
    Measure("policy_change_ms", "Policy change to its objects (ms)", None, at_most=1000),
    Measure("idle_writes", "Writes by an idle controller, apart from its Lease", None, at_most=0),
    Measure("change_ms", "Hardware change to labels and four sinks (ms)", None, at_most=2000),
    Measure("backlog_ms", "10,000 records to PostgreSQL (ms)", None, at_most=2000),
    Measure("find_ms", "Find a GPU among a million rows (ms)", None, at_most=200),
    Measure("history_ms", "Read one GPU's 500 rows among a million (ms)", None, at_most=200),
    Measure("history_mb", "Size of a million rows in SQLite (MB)", None),
    Measure("command_ms", "kubectl gpu history, with Python's start (ms)", None),
    Measure("usage_ms", "A month's GPU-hours of 2,000 GPUs (ms)", None),
    Measure("fault_ms", "Xid to tainted slice (ms)", None, at_most=1000),
    Measure("log_line_ms", "Kernel log line to tainted slice (ms)", None, at_most=1000),
    Measure("scrape_ms", f"Scrape of {GPUS} GPUs, p50 (ms)", None, at_most=20),
    Measure("monitored_mib", "Memory when scraped and pushing (MiB)", None, at_most=130),
    Measure("monitored_millicores", "CPU when scraped and pushing (millicores)", None, at_most=10),
    Measure("placements_ms", "Start to every MIG placement published (ms)", None, at_most=3000),
    Measure("partition_ms", "Make and prepare a partition, p50 (ms)", None),
    Measure("own_share_ms", "The agent's part of that, without API server and NVML (ms)", None, at_most=20),
    Measure("engine_ms", "Maintenance state machine, per node (ms)", None, at_most=1000),
    Measure("help_ms", "kubectl gpu --help (ms)", None, at_most=300),
    *(
        Measure(f"{name}_ms", f"kubectl gpu {name}, 8,000 GPUs (ms)", None, at_most=3000)
        for name in ("status", "free", "explain")
    ),
    *(
        Measure(f"start_{name}", f"An agent's {name} at its first start", None)
        for name in ("reads", "writes")
    ),
    *(Measure(f"pod_{name}", f"An agent's {name} for one pod", None) for name in ("reads", "writes")),
    Measure("idle_watches", "Watches that an idle agent renews in a minute", None),
    Measure("idle_requests", "Other requests of an idle agent", None, at_most=0),
    *(
        Measure(prefix + key, f"{nodes:,} nodes: {title}", None, at_most=limit)
        for prefix, nodes in zip(("small_", ""), bench_scale.SIZES, strict=True)
        for key, title, limit in (
            ("cold_cpu_s", "a cold start, CPU (s)", 45),
            ("cold_wall_s", "a cold start, wall time (s)", None),
            ("peak_mib", "peak memory (MiB)", 400),
            ("churn_millicores", "CPU while claims churn (millicores)", None),
            ("warm_writes", "writes at a warm restart", 0),
            *(
                (f"{name}_ms", f"a change until the {name} follows (ms)", 1000)
                for name in ("phase", "label", "quota")
            ),
            *(
                (f"{name}_growth_mib", f"{name}'s growth with pods (MiB)", 2)
                for name in ("controller", "agent")
            ),
        )
    ),
    *(
        Measure(f"{key}_ratio", f"1,000 nodes over 100: {title}", None, at_most=12)
        for key, title in (("cold_cpu_s", "CPU"), ("cold_wall_s", "wall time"), ("peak_mib", "memory"))
    ),
)


_PARTS_WITH_PEER = {"agent": bench_agent, "pods": bench_pod_start}
_PARTS = {
    "controller": bench_controller,
    "inventory": bench_inventory,
    "health": bench_health,
    "partitions": bench_partitions,
    "maintenance": bench_maintenance,
    "plugin": bench_kubectl,
    "load": bench_load,
    "scale": bench_scale,
}


def bench(peer: str | None, parts: Sequence[str]) -> None:
    """Run these parts, or all of them if none is named."""
    if unknown := set(parts) - {*_PARTS_WITH_PEER, *_PARTS}:
        known = ", ".join([*_PARTS_WITH_PEER, *_PARTS])
        raise GpuyardError(f"the benchmark has no part {min(unknown)}; its parts are {known}")
    programs.GO_RUNTIME_LIMITS.clear()  # Only one cluster runs at a time here, and it may be large.
    runs: dict[str, list[Figures]] = {"gpuyard": [{} for _ in range(RUNS)]}
    for part in (part for part in _PARTS_WITH_PEER if part in parts or not parts):
        for name, measured in _PARTS_WITH_PEER[part].measure(RUNS, peer).items():
            for figures, more in zip(runs.setdefault(name, [{} for _ in measured]), measured, strict=True):
                figures |= more
    for part in (part for part in _PARTS if part in parts or not parts):
        print(f"Measuring the part {part}", flush=True)
        for figures, more in zip(runs["gpuyard"], _PARTS[part].measure(RUNS), strict=True):
            figures |= more
    _report(runs)


def _report(runs: dict[str, list[Figures]]) -> None:
    baseline = "measured in this run" if "peer" in runs else "recorded on another machine"
    caption = f"Medians of {RUNS} runs; the parts load and scale run once. Peer: {baseline}."
    table = Table("", "gpuyard", "peer", "limit", "", box=None, caption=caption)
    results = {}
    for measure in MEASURES:
        values = {
            name: [run[measure.key] for run in all_runs if measure.key in run]
            for name, all_runs in runs.items()
        }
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
