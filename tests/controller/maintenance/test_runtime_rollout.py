"""Restarts of container runtimes, with the real reconciler, budget and Jobs on a model of a cluster."""

import asyncio
import json
from dataclasses import replace

import pytest

from gpuyard.api.labels import MANAGED_BY
from gpuyard.controller.cache.views import RuntimePod
from gpuyard.controller.clusterpolicy.components import runtimes as component
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import Installation
from gpuyard.controller.disruption.budget import shared_budget
from gpuyard.controller.framework.apply import APPLIED_ANNOTATION
from gpuyard.controller.maintenance.reconciler import MaintenanceReconciler
from gpuyard.controller.maintenance.runtime_pods import CONFIGURED_LABEL, arguments_of
from gpuyard.controller.maintenance.runtime_rollout import RETRY_SECONDS, RuntimeRollouts
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from gpuyard.kube import kinds
from tests.controller.clusterpolicy.builders import spec
from tests.controller.maintenance.fake_cluster import FakeApi, FakeContext, physical_gpu

NODES = "/api/v1/nodes/"
JOBS = kinds.JOB.path("gpuyard")
ASKED = {"configure": ["containerd"]}
CHANGED = ASKED | {"containerd": {"socket": "/run/other.sock"}}
LIMIT = 3
GPU = physical_gpu()


class Cluster:
    """A Job takes two turns, and leaves its node's runtime with the flags that it was given."""

    def __init__(self, count):
        self.api = FakeApi()
        self.objects = self.api.objects
        self.installation = Installation("gpuyard", "image:1")
        self.now = 0
        self.pods = []
        self.running_with = {}
        """The flags with which each node's runtime was last configured."""
        self.broken = set()
        """The nodes on which a Job fails."""
        self.restarts = []
        self.busiest = []
        """How many Jobs ran in each turn."""
        self.restart_controller()
        for number in range(count):
            self.add_node(f"node-{number}")

    def restart_controller(self):
        self.context = FakeContext(self.api)
        self.context.installation = self.installation
        self.source = RuntimeRollouts(self.context, lambda: self.now)
        self.context.instances[RuntimeRollouts] = self.source
        self.reconciler = MaintenanceReconciler(self.context)
        self.budget = self.context.get(shared_budget)

    def add_node(self, name):
        self.context.add_node(name, {"gpuyard.dev/gpu.present": "true"})

    def set_ready(self, name, status):
        self.objects[NODES + name]["status"] = {"conditions": [{"type": "Ready", "status": status}]}

    def nodes(self):
        return {node.name: node for node in self.context.cache.nodes.values()}

    def run(self, runtime, turns=60):
        """Return the nodes whose runtimes were restarted meanwhile."""
        policy = spec(runtime=runtime, disruption={"maxUnavailable": LIMIT})
        self.context.cache.policy.spec = policy
        self.context.gpus = [replace(GPU, node=name) for name in self.nodes()]
        self.restarts = []
        self.busiest = []

        async def all_turns():
            for _ in range(turns):
                await self.turn(policy)

        asyncio.run(all_turns())
        return self.restarts

    async def turn(self, policy):
        self.now += 1
        nodes = self.nodes()
        stored = self.api.of_kind(kinds.DAEMON_SET)
        snapshot = Snapshot(
            policy,
            self.installation,
            {kinds.DAEMON_SET: stored},
            nodes=nodes,
            runtime_pods=self.pods,
            runtime_holdup=self.source.delay,
        )
        plan = component.plan(snapshot)
        self.condition = plan.condition
        self.run_pods(nodes.values(), stored if plan.frozen else plan.objects)
        await self.reconciler.reconcile()
        self.busiest.append(self.run_jobs())
        assert not any(node["spec"] for node in self.api.of_kind(kinds.NODE))

    def run_pods(self, nodes, daemon_sets):
        self.pods = []
        for item in daemon_sets:
            name = item["metadata"]["name"]
            arguments = arguments_of(item)
            for node in nodes:
                if is_schedulable_on(item["spec"]["template"]["spec"], node):
                    ready = self.running_with.get(node.name) == flags(arguments)
                    uid = f"{node.name} {arguments}"
                    self.pods.append(RuntimePod(name, uid, node.name, tuple(arguments), True, ready, False))
            applied = {APPLIED_ANNOTATION: json.dumps({"name": f"gpuyard/{name}"})}
            item["metadata"] |= {"generation": 1, "annotations": applied}
            item["metadata"]["labels"] |= MANAGED_BY
            item["status"] = {
                "observedGeneration": 1,
                "numberReady": sum(pod.ready for pod in self.pods),
                "desiredNumberScheduled": len(self.pods),
                "updatedNumberScheduled": len(self.pods),
            }
        self.api.set_all(kinds.DAEMON_SET, daemon_sets)
        self.context.runtime_pods = self.pods

    def run_jobs(self):
        running = [job for job in self.api.of_kind(kinds.JOB) if "status" not in job]
        for job in running:
            if job.setdefault("began", self.now) == self.now:
                continue
            pod = job["spec"]["template"]["spec"]
            node = pod["nodeName"]
            wanted = flags(pod["containers"][0]["args"])
            ending = "Failed" if node in self.broken else "Complete"
            job["status"] = {"conditions": [{"type": ending, "status": "True"}]}
            if self.running_with.get(node) != wanted:
                self.restarts.append(node)
                if node not in self.broken:
                    self.running_with[node] = wanted
        return len(running)


def flags(arguments):
    wanted = [word for word in arguments if word not in ("--check-only", "--once")]
    return wanted if any(word.startswith("--configure") for word in wanted) else None


@pytest.fixture
def configured():
    cluster = Cluster(7)
    cluster.run(ASKED)
    return cluster


def test_every_change_of_the_settings_takes_one_canary_before_it_fills_the_budget():
    cluster = Cluster(7)
    for runtime, reason in ((ASKED, "Configured"), (CHANGED, "Configured"), ({}, None)):
        assert sorted(cluster.run(runtime)) == sorted(cluster.nodes())
        assert next(filter(None, cluster.busiest)) == 1
        assert max(cluster.busiest) == LIMIT
        assert (cluster.condition and cluster.condition.reason) == reason
    assert not any(CONFIGURED_LABEL in node.labels for node in cluster.nodes().values())
    assert not [path for path in cluster.objects if path.startswith(JOBS)]


def test_new_nodes_wait_for_the_budget_that_others_have_taken(configured):
    budget = configured.budget
    for number in range(LIMIT):
        asyncio.run(budget.reserve(f"node-{number}", "health", LIMIT))
        configured.add_node(f"new-{number}")
    assert configured.run(ASKED, 10) == []
    assert "new-0 waits, as disruption.maxUnavailable is 3" in configured.condition.message
    asyncio.run(budget.release("health", lambda node, _: node == "node-0"))
    assert configured.run(ASKED, 20) == ["new-0", "new-1", "new-2"]
    assert max(configured.busiest) == 1


@pytest.mark.parametrize("runtime", [CHANGED, {}])
def test_a_failure_stops_the_rest_also_for_a_new_controller_until_that_node_is_mended(configured, runtime):
    configured.broken = {"node-0"}
    assert configured.run(runtime, 15) == ["node-0"]
    configured.restart_controller()
    assert configured.run(runtime, 10) == []
    assert configured.condition.reason == "NodeFailed"
    assert "failed on node-0" in configured.condition.message
    assert not configured.budget.disrupted
    configured.now += RETRY_SECONDS
    assert configured.run(runtime, 10) == ["node-0"]
    configured.now += RETRY_SECONDS
    configured.broken = set()
    assert sorted(configured.run(runtime)) == sorted(configured.nodes())


def test_an_upgrade_from_the_first_release_can_restore_every_node_although_it_ran_no_job(configured):
    for node in configured.nodes():
        configured.objects[NODES + node]["metadata"] = {
            "name": node,
            "resourceVersion": "0",
            "labels": {"gpuyard.dev/gpu.present": "true"},
        }
    configured.installation = Installation("gpuyard", "image:2")
    configured.restart_controller()
    assert configured.run(ASKED, 10) == []
    assert max(configured.busiest) == 0
    assert len(configured.run({})) == 7


def test_a_node_that_leaves_the_selector_is_restored(configured):
    for node in set(configured.nodes()) - {"node-3"}:
        configured.objects[NODES + node]["metadata"]["labels"]["pool"] = "a"
    assert configured.run(ASKED | {"nodeSelector": {"pool": "a"}}, 15) == ["node-3"]


def test_a_node_that_was_down_is_restored_when_it_returns(configured):
    configured.set_ready("node-1", "Unknown")
    assert len(configured.run({})) == 6
    assert configured.condition is None
    configured.set_ready("node-1", "True")
    assert configured.run({}, 10) == ["node-1"]
    assert not any(configured.running_with.values())


@pytest.mark.parametrize(
    ("runtime", "label"), [(CHANGED | {"nodeSelector": {"pool": "a"}}, "pool"), ({}, CONFIGURED_LABEL)]
)
def test_a_failed_node_that_stays_down_can_be_taken_out_of_the_rollout(configured, runtime, label):
    for node in configured.nodes():
        configured.objects[NODES + node]["metadata"]["labels"]["pool"] = "a"
    configured.broken = {"node-0"}
    assert configured.run(runtime, 15) == ["node-0"]
    configured.set_ready("node-0", "Unknown")
    # A Job does not end while its pod is on a node that is down.
    stuck = {"template": {"spec": {"nodeName": "node-0"}}}
    configured.objects[f"{JOBS}/stuck"] = {"metadata": {"name": "stuck", "labels": {}}, "spec": stuck}
    configured.objects[f"{JOBS}/stuck"]["status"] = {"terminating": 1}
    assert configured.run(runtime, 10) == []
    del configured.objects[NODES + "node-0"]["metadata"]["labels"][label]
    assert sorted(configured.run(runtime)) == sorted(set(configured.nodes()) - {"node-0"})
    assert not configured.budget.disrupted


def test_a_failed_canary_that_leaves_the_selector_is_followed_by_another_canary():
    cluster, runtime = Cluster(7), ASKED | {"nodeSelector": {"pool": "a"}}
    for node in cluster.nodes():
        cluster.objects[NODES + node]["metadata"]["labels"]["pool"] = "a"
    cluster.broken = set(cluster.nodes())
    assert cluster.run(runtime, 15) == ["node-0"]
    del cluster.objects[NODES + "node-0"]["metadata"]["labels"]["pool"]
    assert cluster.run(runtime, 15) == ["node-1"]
