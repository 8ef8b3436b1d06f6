"""What one node asks of the API server: to start, for a pod, and when idle. It needs a kubelet."""

import time
from collections import Counter
from collections.abc import Iterator

from e2e.benchmarks.fake_fleet import DRIVER, GPUS
from e2e.sandbox.agent import Agent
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
    yield from [{} if why_no_namespaces() else _measure()] * runs


def _measure() -> dict[str, float]:
    with Cluster(blank=True) as cluster:
        api = cluster.api
        node = cluster.add_kubelet_node()
        cluster.install_chart("--set=controller.replicas=0", "--set=policy.spec.nodeSelector.no=node")
        Controller(cluster).wait_ready()

        def asked(seconds: float = _SETTLING_SECONDS) -> Counter[str]:
            time.sleep(seconds)
            own = [request for request in cluster.audit.read_new() if request.account == "gpuyard-agent"]
            return Counter(
                "watches" if r.verb == "watch" else "writes" if r.is_write else "reads" for r in own
            )

        host = SimulatedHost.create(node.folder / "host", models.machine(f"h100:{GPUS}", "load"))
        token = cluster.token(bound_to={"apiVersion": "v1", "kind": "Node", "name": node.name})
        Agent(node, host.root, cluster.write_kubeconfig("agent", token))
        until("its GPUs", lambda: api.get(f"{POLICIES}/default")["status"].get("gpus") == GPUS)
        start = asked()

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
        pod = asked()
        idle = asked(IDLE_SECONDS)
        api.delete(pods("default"))
        until("the pod to go", lambda: not api.get(pods("default"))["items"])
        pod += asked(_SETTLING_SECONDS * 2)
        return {
            **{f"start_{kind}": start[kind] for kind in ("reads", "writes")},
            **{f"pod_{kind}": pod[kind] for kind in ("reads", "writes")},
            "idle_watches": idle["watches"] * 60 / IDLE_SECONDS,
            "idle_requests": idle["reads"] + idle["writes"],
        }
