"""Restarts of container runtimes, with the real engine, budget and Jobs on a model of a cluster."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.cache.views import NodeView, RuntimePod
from gpuyard.controller.clusterpolicy.components import runtimes as component
from gpuyard.controller.clusterpolicy.components.runtimes import CONFIGURED_LABEL
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import Installation
from gpuyard.controller.disruption.budget import DisruptionBudget
from gpuyard.controller.framework import apply
from gpuyard.controller.maintenance.jobs import JobRunner
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.controller.maintenance.runtime_rollout import RETRY_SECONDS, RuntimeRollouts
from gpuyard.controller.maintenance.state_machine import MaintenanceStateMachine
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from gpuyard.kube import kinds
from tests.controller.maintenance.test_state_machine import merged

NODES = "/api/v1/nodes/"
JOBS = kinds.JOB.path("gpuyard")
ASKED = {"configure": ["containerd"]}
CHANGED = ASKED | {"containerd": {"socket": "/run/other.sock"}}
LIMIT = 3


class Cluster:
    """A Job takes two turns, and leaves its node's runtime with the flags that it was given."""

    def __init__(self, count):
        self.objects, self.daemon_sets, self.pods, self.now = {}, [], {}, 0
        self.running_with, self.restarts, self.broken, self.busiest = {}, [], set(), []
        self.installation = Installation("gpuyard", "image:1")
        for number in range(count):
            self.add_node(f"node-{number}")
        self.restart_controller()

    def restart_controller(self):
        observer = SimpleNamespace(
            nodes=SimpleNamespace(values=lambda: list(self.nodes().values())),
            runtime_pods=SimpleNamespace(values=lambda: list(self.pods.values()), size=1),
        )
        self.jobs = JobRunner(self, "gpuyard")
        self.source = RuntimeRollouts(self, observer, self.jobs, lambda: None, lambda: self.now)
        self.engine = MaintenanceStateMachine(
            self, DisruptionBudget(self, "gpuyard"), self, lambda *_: None, lambda: self.now
        )

    def add_node(self, name):
        metadata = {"name": name, "resourceVersion": "0", "labels": {"gpuyard.dev/gpu.present": "true"}}
        self.objects[NODES + name] = {"metadata": metadata, "spec": {}}
        self.set_ready(name, "True")

    def set_ready(self, name, status):
        self.objects[NODES + name]["status"] = {"conditions": [{"type": "Ready", "status": status}]}

    def nodes(self):
        found = (NodeView.from_object(body) for path, body in self.objects.items() if path.startswith(NODES))
        return {node.name: node for node in found}

    def run(self, runtime, turns=60):
        """Returns the nodes whose runtimes were restarted meanwhile."""
        fields = {"runtime": runtime, "disruption": {"maxUnavailable": LIMIT}}
        spec = PolicySpec.model_validate({"resourceRegistration": "dra", **fields})
        self.restarts, self.busiest = [], []

        async def all_turns():
            for _ in range(turns):
                await self.turn(spec)

        asyncio.run(all_turns())
        return self.restarts

    async def turn(self, spec):
        self.now += 1
        made, nodes = {kinds.DAEMON_SET: self.daemon_sets}, self.nodes()
        snapshot = Snapshot(spec, self.installation, made, nodes=nodes, runtime_pods=list(self.pods.values()))
        plan = component.plan(replace(snapshot, runtime_holdup=self.source.holdup))
        self.condition = plan.condition
        self.run_pods(nodes, self.daemon_sets if plan.frozen else plan.objects)
        await self.engine.refresh(nodes)
        view = FleetSnapshot(spec, self.installation, nodes, dict.fromkeys(nodes, ()), self.engine.states)
        await self.source.report(
            view, await self.engine.advance(await self.source.rollouts(view), nodes, LIMIT)
        )
        await self.jobs.prune(self.source.job_owners(view))
        self.busiest.append(self.run_jobs())
        assert not any(body["spec"] for path, body in self.objects.items() if path.startswith(NODES))

    def run_pods(self, nodes, daemon_sets):
        self.daemon_sets, self.pods = daemon_sets, {}
        for item in daemon_sets:
            arguments, name = component.arguments_of(item), item["metadata"]["name"]
            for node in [
                node for node in nodes.values() if is_schedulable_on(item["spec"]["template"]["spec"], node)
            ]:
                ready, uid = self.running_with.get(node.name) == flags(arguments), f"{node.name} {arguments}"
                self.pods[node.name] = RuntimePod(name, uid, node.name, tuple(arguments), True, ready, False)
            record = json.dumps({"name": f"gpuyard/{name}"})
            item["metadata"] |= {"generation": 1, "annotations": {apply.APPLIED_ANNOTATION: record}}
            item["status"] = {
                "observedGeneration": 1,
                "numberReady": sum(pod.ready for pod in self.pods.values()),
                **dict.fromkeys(("desiredNumberScheduled", "updatedNumberScheduled"), len(self.pods)),
            }

    def run_jobs(self):
        running = [job for path, job in self.objects.items() if path.startswith(JOBS) and "status" not in job]
        for job in running:
            if job.setdefault("began", self.now) < self.now:
                pod = job["spec"]["template"]["spec"]
                node, wanted = pod["nodeName"], flags(pod["containers"][0]["args"])
                ending = "Failed" if node in self.broken else "Complete"
                job["status"] = {"conditions": [{"type": ending, "status": "True"}]}
                if self.running_with.get(node) != wanted:
                    self.restarts.append(node)
                    self.running_with |= {} if node in self.broken else {node: wanted}
        return len(running)

    # The API server

    async def find(self, path):
        return self.objects.get(path)

    async def items(self, path, _=None):
        if path == kinds.DAEMON_SET.path("gpuyard"):
            return self.daemon_sets
        return [body for key, body in self.objects.items() if key.startswith(f"{path}/")]

    async def patch(self, path, change):
        return await self.replace(path, merged(self.objects[path], change))

    async def create(self, path, body):
        return await self.replace(
            f"{path}/{body['metadata']['name']}", merged(body, {"metadata": {"uid": "1"}})
        )

    async def replace(self, path, body):
        self.objects[path] = body
        return body

    async def delete(self, path, _):
        del self.objects[path]

    # The engine's steps

    async def work(self, node, current, rollout):
        assert current.step == "Acting"
        return await rollout.act(node, current)

    async def blocker(self, *_):
        return None

    async def unfinished(self, node):
        return await self.jobs.running_on(node)

    def sound(self, *_):
        return []


def flags(arguments):
    wanted = [word for word in arguments if word not in ("--check-only", "--once")]
    return wanted if any(word.startswith("--configure") for word in wanted) else None


@pytest.fixture
def configured():
    cluster = Cluster(7)
    cluster.run(ASKED)
    return cluster


def test_the_first_settings_a_change_and_the_removal_each_take_one_canary_and_then_the_budget():
    cluster = Cluster(7)
    for runtime, reason in ((ASKED, "Configured"), (CHANGED, "Configured"), ({}, None)):
        assert sorted(cluster.run(runtime)) == sorted(cluster.nodes())
        assert (next(filter(None, cluster.busiest)), max(cluster.busiest)) == (1, LIMIT)
        assert (cluster.condition and cluster.condition.reason) == reason
    assert not any(CONFIGURED_LABEL in node.labels for node in cluster.nodes().values())
    assert not [path for path in cluster.objects if path.startswith(JOBS)]


def test_new_nodes_wait_for_the_budget_that_others_have_taken(configured):
    budget = configured.engine._budget
    for number in range(LIMIT):
        asyncio.run(budget.take(f"node-{number}", "health", LIMIT))
        configured.add_node(f"new-{number}")
    assert configured.run(ASKED, 10) == []
    assert "new-0 waits, as disruption.maxUnavailable is 3" in configured.condition.message
    asyncio.run(budget.release("health", lambda node, _: node == "node-0"))
    assert (configured.run(ASKED, 20), max(configured.busiest)) == (["new-0", "new-1", "new-2"], 1)


@pytest.mark.parametrize("runtime", [CHANGED, {}])
def test_a_failure_stops_the_rest_also_for_a_new_controller_until_that_node_is_mended(configured, runtime):
    configured.broken = {"node-0"}
    assert configured.run(runtime, 15) == ["node-0"]
    configured.restart_controller()
    assert configured.run(runtime, 10) == []
    assert (configured.condition.reason, "failed on node-0" in configured.condition.message) == (
        "NodeFailed",
        True,
    )
    assert not configured.engine._budget.places
    configured.now += RETRY_SECONDS
    assert configured.run(runtime, 10) == ["node-0"]
    configured.now += RETRY_SECONDS
    configured.broken = set()
    assert sorted(configured.run(runtime)) == sorted(configured.nodes())


def test_an_upgrade_from_the_first_release_runs_no_job_and_can_still_restore_every_node(configured):
    for node in configured.nodes():
        configured.objects[NODES + node]["metadata"] = {
            "name": node,
            "resourceVersion": "0",
            "labels": {"gpuyard.dev/gpu.present": "true"},
        }
    configured.installation = Installation("gpuyard", "image:2")
    configured.restart_controller()
    assert (configured.run(ASKED, 10), max(configured.busiest)) == ([], 0)
    assert len(configured.run({})) == 7


def test_a_node_that_leaves_the_selector_is_restored_and_so_is_one_that_was_down(configured):
    for node in set(configured.nodes()) - {"node-3"}:
        configured.objects[NODES + node]["metadata"]["labels"]["pool"] = "a"
    assert configured.run(ASKED | {"nodeSelector": {"pool": "a"}}, 15) == ["node-3"]
    configured.set_ready("node-1", "Unknown")
    assert (len(configured.run({})), configured.condition) == (5, None)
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
    assert not configured.engine._budget.places


def test_a_failed_canary_that_leaves_the_selector_is_followed_by_another_canary():
    cluster, runtime = Cluster(7), ASKED | {"nodeSelector": {"pool": "a"}}
    for node in cluster.nodes():
        cluster.objects[NODES + node]["metadata"]["labels"]["pool"] = "a"
    cluster.broken = set(cluster.nodes())
    assert cluster.run(runtime, 15) == ["node-0"]
    del cluster.objects[NODES + "node-0"]["metadata"]["labels"]["pool"]
    assert cluster.run(runtime, 15) == ["node-1"]
