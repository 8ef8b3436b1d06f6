"""The part `scale`: the controller on fleets of 100 and 1,000 nodes, while claims come and go."""

import asyncio
import base64
import json
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, repeat
from random import Random
from threading import Event, Thread

from aiohttp import web

from e2e.benchmarks.fake_fleet import DRIVER, GPUS, FakeFleet, run_in_threads
from e2e.sandbox.agent import Agent
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.controller import ACCOUNT, Controller
from e2e.sandbox.kubeapi import CLASSES, GPU_CLASSES, PHYSICAL_GPUS, POLICIES, SLICES, KubeApi, pods
from e2e.sandbox.process_usage import cpu_ms, peak_mib, rss_mib
from e2e.sandbox.processes import free_ports
from e2e.sandbox.waiting import until
from gpuyard.api.json_types import Json
from gpuyard.domain import journal
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

SIZES = (100, 1000)
PLAIN_PODS = 20_000
FURTHER_PODS = 5_000
CHURN_PER_SECOND = 2
CHURNING = 40
CHANGES = 21
PAUSE_SECONDS = (0.5, 1)
WATCHED_SECONDS = 30

_LONG = 1800
_QUEUE = "/apis/kueue.x-k8s.io/v1beta2/clusterqueues/all"
_COUNT = "gpuyard.dev/gpu.count"


def measure(runs: int) -> Iterator[dict[str, float]]:
    """The two fleets take ten minutes, so one run stands for all."""
    small, large = map(measure_fleet, SIZES)
    figures = large | {f"small_{key}": value for key, value in small.items()}
    for key in ("cold_cpu_s", "cold_wall_s", "peak_mib"):
        figures[f"{key}_ratio"] = large[key] / small[key]
    yield from repeat(figures, runs)


def measure_fleet(nodes: int) -> dict[str, float]:
    with Cluster(blank=True) as cluster, cluster.space.network():
        api = cluster.api
        (port,) = free_ports(1)
        cluster.install_accounts()
        fleet = FakeFleet(cluster)
        run_in_threads(partial(fleet.add, port=port), range(nodes))
        run_in_threads(
            lambda number: _add_plain_pod(api, number, f"node-{number % nodes}"), range(PLAIN_PODS)
        )
        _create_policy_and_class(api)
        with _journals(fleet, port) as read:
            with _churn(api):
                began = time.monotonic()
                controller = Controller(cluster)
                until("every journal", lambda: len(read) == nodes, _LONG)
                _wait_until_reconciled(cluster, nodes)
                pid = controller.process.pid
                figures = {"cold_wall_s": time.monotonic() - began, "cold_cpu_s": cpu_ms(pid) / 1e3}
                until("the agents' pods", lambda: _policy(api)["agents"]["updated"] == nodes, _LONG)
                figures["churn_millicores"] = _millicores(pid)
                figures |= _changes_ms(api, nodes)
                figures["peak_mib"] = peak_mib(pid)
            until("the last write", lambda: not cluster.audit.count_writes(ACCOUNT, 5), _LONG)
            controller.process.stop()
            read.clear()
            controller = Controller(cluster)
            until("every journal", lambda: len(read) == nodes, _LONG)
            figures["warm_writes"] = cluster.audit.count_writes(ACCOUNT, WATCHED_SECONDS)
            return figures | _growth_mib(cluster, controller, nodes)


def _add_plain_pod(api: KubeApi, number: int, node: str) -> None:
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}
    api.create(pods("default"), {"metadata": {"name": f"plain-{number}"}, "spec": spec})


def _create_policy_and_class(api: KubeApi) -> None:
    """Create a policy with a Kueue quota, and a GPUClass. Kueue's CRDs are stand-ins that take anything."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("ResourceFlavor", "ClusterQueue", "LocalQueue"):
        plural = f"{kind.lower()}s"
        spec = {
            "group": "kueue.x-k8s.io",
            "scope": "Namespaced" if kind == "LocalQueue" else "Cluster",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1beta2", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.kueue.x-k8s.io"}, "spec": spec}
        api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    queue = {"name": "all", "localQueues": [{"name": "gpu", "namespace": "default"}]}
    policy = {"resourceRegistration": "dra", "enableKueue": True, "kueue": {"equalResources": [queue]}}
    for path, kind, resource_spec in ((POLICIES, "ClusterPolicy", policy), (GPU_CLASSES, "GPUClass", {})):
        api.create(
            path,
            {
                "apiVersion": "gpuyard.dev/v1alpha1",
                "kind": kind,
                "metadata": {"name": "default"},
                "spec": resource_spec,
            },
        )


def _wait_until_reconciled(cluster: Cluster, nodes: int) -> None:
    """Wait until the controller has written everything that follows from the fleet.

    The audit log says when to begin looking, since listing every object costs the API server seconds.
    """
    api = cluster.api
    written = 0

    def all_written() -> bool:
        nonlocal written
        written += sum(request.resource == "physicalgpus/status" for request in cluster.audit.read_new())
        return written >= nodes * GPUS

    until("as many writes as GPUs", all_written, _LONG)
    until(
        "the labels", lambda: not api.get("/api/v1/nodes", labelSelector=f"{_COUNT}!={GPUS}")["items"], _LONG
    )
    until(
        "the phases",
        lambda: {gpu["status"].get("phase") for gpu in api.get(PHYSICAL_GPUS)["items"]} == {"Ready"},
    )
    until(
        "the class",
        lambda: api.get(f"{GPU_CLASSES}/default")["status"]["matchingPhysicalGPUCount"] == nodes * GPUS,
    )
    until("its DeviceClass", lambda: api.exists(f"{CLASSES}/default.class.gpuyard.dev"))
    until("the quota", lambda: _quota(api) == nodes * GPUS)


def _changes_ms(api: KubeApi, nodes: int) -> dict[str, float]:
    random = Random(0)

    def timed(change: Callable[[], object], has_taken_effect: Callable[[], bool]) -> float:
        # Without a pause, a change would wait out the debounce that the one before it has started.
        time.sleep(random.uniform(*PAUSE_SECONDS))
        began = time.perf_counter()
        change()
        until("the change", has_taken_effect, longest_pause=0.02)
        return (time.perf_counter() - began) * 1e3

    def of_node(number: int) -> tuple[float, float, float]:
        node = f"/api/v1/nodes/node-{number}"
        gpu = f"{PHYSICAL_GPUS}/node-{number}-0000-18-00-0"
        conditions = [
            condition | {"status": "False", "reason": "Xid"}
            if condition["type"] == "HardwareHealthy"
            else condition
            for condition in api.get(gpu)["status"]["conditions"]
        ]
        return (
            timed(
                lambda: api.patch(f"{gpu}/status", {"status": {"conditions": conditions}}),
                lambda: api.get(gpu)["status"]["phase"] == "Failed",
            ),
            timed(
                lambda: api.patch(node, {"metadata": {"labels": {_COUNT: None}}}),
                lambda: _COUNT in api.get(node)["metadata"]["labels"],
            ),
            timed(
                lambda: api.delete(SLICES, fieldSelector=f"spec.nodeName=node-{number}"),
                lambda: _quota(api) == (nodes - number - 1) * GPUS,
            ),
        )

    times = zip(*map(of_node, range(CHANGES)), strict=True)
    return dict(zip(("phase_ms", "label_ms", "quota_ms"), map(statistics.median, times), strict=True))


def _growth_mib(cluster: Cluster, controller: Controller, nodes: int) -> dict[str, float]:
    """Measure what further pods with no GPU add to each daemon. One in fifty is on the agent's own node."""
    node = cluster.add_bare_node("real")
    host = SimulatedHost.create(node.folder / "host", models.machine(f"h100:{GPUS}", "real"))
    agent = Agent(node, host.root, cluster.kubeconfig)
    until("its labels", lambda: _COUNT in cluster.api.get("/api/v1/nodes/real")["metadata"].get("labels", ()))
    time.sleep(10)
    daemons = {"controller": controller.process.pid, "agent": agent.process.pid}
    before = {name: rss_mib(pid) for name, pid in daemons.items()}
    run_in_threads(
        lambda number: _add_plain_pod(
            cluster.api, number, f"node-{number % nodes}" if number % 50 else "real"
        ),
        range(PLAIN_PODS, PLAIN_PODS + FURTHER_PODS),
    )
    return {f"{name}_growth_mib": rss_mib(pid) - before[name] for name, pid in daemons.items()}


def _millicores(pid: int) -> float:
    """The journals' long polls end in bursts, so the time that is measured is one whole cycle of them."""
    before = cpu_ms(pid)
    time.sleep(journal.MAX_WAIT_SECONDS)
    return (cpu_ms(pid) - before) / journal.MAX_WAIT_SECONDS


def _policy(api: KubeApi) -> Json:
    return dict(api.get(f"{POLICIES}/default")["status"])


def _quota(api: KubeApi) -> int:
    resources = api.get(_QUEUE)["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
    return next(
        int(resource["nominalQuota"]) for resource in resources if resource["name"] not in ("cpu", "memory")
    )


@contextmanager
def _churn(api: KubeApi) -> Iterator[None]:
    """Create and delete pods with claims. The real scheduler and controller manager handle each claim."""
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER}}
    template = {"metadata": {"name": "one"}, "spec": {"spec": {"devices": {"requests": [request]}}}}
    api.create("/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates", template)
    spec = {
        "containers": [{"name": "main", "image": "none"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "one"}],
    }
    stop = Event()

    def churn() -> None:
        for number in count():
            api.create(pods("default"), {"metadata": {"name": f"job-{number}"}, "spec": spec})
            api.delete(f"{pods('default')}/job-{number - CHURNING}", gracePeriodSeconds="0")
            if stop.wait(1 / CHURN_PER_SECOND):
                return

    thread = Thread(target=churn)
    thread.start()
    try:
        yield
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


@contextmanager
def _journals(fleet: FakeFleet, port: int) -> Iterator[set[str]]:
    """Serve every agent's journal from one server, and give the set of nodes whose journal is stored."""
    read: set[str] = set()

    async def answer(request: web.Request) -> web.Response:
        claims = request.headers["Authorization"].split(".")[1]
        node = json.loads(base64.urlsafe_b64decode(f"{claims}=="))["aud"][0].rpartition("/")[2]
        page = fleet.page(int(node.removeprefix("node-")))
        if request.query["id"]:
            read.add(node)
            page |= {"restarted": False, "spans": []}
            await asyncio.sleep(int(request.query["wait"]))
        return web.json_response(page)

    app = web.Application()
    app.router.add_get(journal.PATH, answer)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start())
    thread = Thread(target=loop.run_forever)
    thread.start()
    try:
        yield read
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
