"""The part `load`: the requests of one agent at its start, for one pod, and when idle. It needs a kubelet."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import repeat

from e2e.benchmarks.fake_fleet import DRIVER, GPUS
from e2e.sandbox.agent import Agent
from e2e.sandbox.audit import Request
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.controller import Controller
from e2e.sandbox.kubeapi import POLICIES, claims, pods
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

IDLE_SECONDS = 120

_SETTLING_SECONDS = 5


def measure(runs: int) -> Iterator[dict[str, float]]:
    """Counts do not vary, so one run stands for all."""
    yield from repeat({} if why_no_namespaces() else _measure(), runs)


def _kind(request: Request) -> str:
    if request.verb == "watch":
        return "watches"
    return "writes" if request.is_write else "reads"


def _measure() -> dict[str, float]:
    with Cluster(blank=True) as cluster:
        api = cluster.api
        node = cluster.add_kubelet_node()
        cluster.install_chart("--set=controller.replicas=0", "--set=policy.spec.nodeSelector.no=node")
        Controller(cluster).wait_ready()

        def requests_after(seconds: float = _SETTLING_SECONDS) -> Counter[str]:
            """Wait that long, and count the agent's requests since the last call by their kind."""
            time.sleep(seconds)
            requests = cluster.audit.read_new()
            return Counter(_kind(request) for request in requests if request.account == "gpuyard-agent")

        host = SimulatedHost.create(node.folder / "host", models.machine(f"h100:{GPUS}", "load"))
        token = cluster.node_token(node.name)
        Agent(node, host.root, cluster.write_kubeconfig("agent", token))
        until("its GPUs", lambda: api.get(f"{POLICIES}/default")["status"].get("gpus") == GPUS)
        start = requests_after()

        request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER}}
        api.create(
            claims("default"), {"metadata": {"name": "job"}, "spec": {"devices": {"requests": [request]}}}
        )
        spec = {
            "containers": [
                {"name": "main", "image": "busybox:1.37", "resources": {"claims": [{"name": "gpu"}]}}
            ],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": "job"}],
            "terminationGracePeriodSeconds": 1,
        }
        api.create(pods("default"), {"metadata": {"name": "job"}, "spec": spec})
        until("the pod", lambda: api.get(f"{pods('default')}/job")["status"]["phase"] == "Running")
        pod = requests_after()
        idle = requests_after(IDLE_SECONDS)
        api.delete(pods("default"))
        until("the pod to go", lambda: not api.get(pods("default"))["items"])
        pod += requests_after(_SETTLING_SECONDS * 2)
        return {
            **{f"start_{kind}": start[kind] for kind in ("reads", "writes")},
            **{f"pod_{kind}": pod[kind] for kind in ("reads", "writes")},
            "idle_watches": idle["watches"] * 60 / IDLE_SECONDS,
            "idle_requests": idle["reads"] + idle["writes"],
        }
