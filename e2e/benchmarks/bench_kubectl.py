"""The part `plugin`: `kubectl gpu` commands on a fleet of 8,000 GPUs, from Python's start to their end."""

import subprocess
import time
from collections.abc import Iterator
from functools import partial

from e2e.benchmarks.fake_fleet import DRIVER, FakeFleet, run_in_threads
from e2e.sandbox import programs
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError

NODES = 1000

_COMMANDS = {
    "help_ms": ("--help", "Commands:"),
    "status_ms": ("status", "8,000 GPUs"),
    "free_ms": ("free", "7000"),
    "explain_ms": ("explain waiting", "at most 1 on any node"),
}
"""The arguments of each command, and some text that its output must have."""


def measure(runs: int) -> Iterator[dict[str, float]]:
    with Cluster() as cluster, cluster.space.network():
        fill(cluster)
        for _ in range(runs):
            yield {key: _run_ms(cluster, *command) for key, command in _COMMANDS.items()}


def fill(cluster: Cluster) -> None:
    """Create the fleet, and one pod that the scheduler cannot place."""
    api = cluster.api
    run_in_threads(partial(FakeFleet(cluster).add, phase="Ready"), range(NODES))
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER, "count": 4}}
    api.create(
        claims("default"), {"metadata": {"name": "waiting"}, "spec": {"devices": {"requests": [request]}}}
    )
    spec = {
        "containers": [{"name": "main", "image": "none"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": "waiting"}],
    }
    api.create(pods("default"), {"metadata": {"name": "waiting"}, "spec": spec})
    until(
        "the scheduler",
        lambda: "Unschedulable" in str(api.get(f"{pods('default')}/waiting")["status"]),
        600,
        1,
    )


def _run_ms(cluster: Cluster, words: str, expected: str) -> float:
    env = programs.environment() | {"KUBECONFIG": str(cluster.kubeconfig)}
    began = time.perf_counter()
    done = subprocess.run(
        [GPUYARD.with_name("kubectl-gpu"), *words.split()], env=env, capture_output=True, text=True
    )
    if expected not in done.stdout:
        raise GpuyardError(f"kubectl gpu {words} said: {done.stdout}{done.stderr}")
    return (time.perf_counter() - began) * 1e3
