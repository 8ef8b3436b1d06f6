"""GPUCordons, drains, and evictions from unhealthy GPUs."""

import json
import signal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from e2e.sandbox.kubeapi import CORDONS, Refused, pods
from e2e.sandbox.metrics import parse_samples
from e2e.sandbox.names import GPU, NVIDIA_GPU, SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario

CORDONED = {"gpuyard.dev/cordoned": "true"}
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
LEDGER = "/api/v1/namespaces/gpuyard/configmaps/gpuyard-disruptions"


def disrupted_nodes(env):
    return (
        list(json.loads(env.api.get(LEDGER)["data"]["ledger.json"])["nodes"])
        if env.api.exists(LEDGER)
        else []
    )


class TestCordonBySerial(Scenario):
    def test_it_needs_a_reason(self, env):
        env.controller.start_with_policy()
        self.first = env.add_node("gb200:4")
        self.second = env.add_node("l4")
        self.first.start_agent()
        self.second.start_agent()
        self.first.wait_for_phases(*["Ready"] * 4)
        self.serial = self.first.serials()[0]
        self.uuid = self.first.host.machine.cards[2].nvml["uuid"]
        assert "needs a --reason" in env.kubectl_gpu("cordon", self.serial, code=1).stderr

    def test_an_ambiguous_serial_is_refused(self, env):
        self.second.wait_for_phases("Ready")
        assert "more than one GPU" in env.kubectl_gpu("cordon", "165", "--reason=x", code=1).stderr

    def test_a_dry_run_changes_nothing(self, env):
        assert (
            env.kubectl_gpu("drain", self.serial, "--reason=x", "--dry-run").stdout.count("would cordon") == 2
        )
        assert env.names(CORDONS) == []

    def test_it_takes_every_gpu_of_the_board(self, env):
        assert (
            "that is 2 GPUs"
            in env.kubectl_gpu("cordon", f"--serial={self.serial}", "--reason=RMA-882").stderr
        )
        done = env.kubectl_gpu("cordon", "gpu", self.uuid[:12].upper(), "--reason=noisy", "-ojson")
        assert [gpu["uuid"] for gpu in json.loads(done.stdout)["gpus"]] == [self.uuid]
        self.first.wait_for_device_taints(dict.fromkeys(GPU[:3], CORDONED))
        assert "RMA-882" in env.cluster.kubectl("get", "gpucordons")
        until_equal(lambda: self.first.metric_values("gpuyard_gpu_cordoned"), [1, 1, 1, 0])

    def test_one_gpu_can_be_uncordoned_by_its_slot(self, env):
        env.kubectl_gpu("uncordon", f"{self.first.name}/{SLOTS[2]}")
        self.first.wait_for_device_taints(dict.fromkeys(GPU[:2], CORDONED))

    def test_it_follows_the_board_to_another_node(self, env):
        env.controller.daemon.process.stop()
        self.second.agent.process.stop()
        self.second.delete_slices()
        with self.first.host.change() as source, self.second.host.change() as target:
            target.cards[0].nvml = source.cards.pop(0).nvml
        self.second.start_agent()
        (published,) = until("its slice", lambda: self.second.api.slices(self.second.name))
        assert published["metadata"]["generation"] == 1
        assert self.second.device_taints() == {GPU[0]: CORDONED}
        env.kubectl_gpu("uncordon", f"--serial={self.serial}")
        self.second.wait_for_device_taints({})


class TestCordonWithNoEffect(Scenario):
    def test_a_drain_on_an_observing_node_is_refused(self, env):
        env.controller.start_with_policy()
        node = env.add_node("l4")
        node.start_agent("--mode=none")
        node.wait_for_phases("Ready")
        flags = (f"--node={node.name}", "--slot=18:00.0", "--reason=test")
        assert "mode is none" in env.kubectl_gpu("drain", *flags, code=1).stderr

    def test_a_serial_that_matches_nothing_is_reported(self, env):
        assert "wherever it appears" in env.kubectl_gpu("cordon", "--serial=A/b c", "--reason=test").stderr
        assert "nothing to drain" in env.kubectl_gpu("drain", "--serial=typo", "--reason=test", code=1).stderr
        until("its status", lambda: "NoMatch" in json.dumps(env.api.get(CORDONS)))

    def test_a_bad_cordon_is_refused(self, env):
        for spec, complaint in (
            ({"serial": "1", "uuid": "2", "reason": "x"}, "exactly one of"),
            ({"node": "a", "reason": "x"}, "go together"),
            ({"serial": "1"}, "spec.reason: Required"),
        ):
            body = {"apiVersion": "gpuyard.dev/v1alpha1", "kind": "GPUCordon", "metadata": {"name": "bad"}}
            with pytest.raises(Refused, match=complaint):
                env.api.create(CORDONS, body | {"spec": spec})


class DrainSteps(Scenario):
    def test_a_pod_that_nothing_would_replace_needs_force(self, env, real_node):
        env.controller.start_with_policy(self.mode)
        real_node.simulate("h100:2")
        real_node.start_agent(f"--mode={self.mode}", "--no-pod-annotation")
        if self.mode == "dp":
            real_node.wait_for_allocatable({NVIDIA_GPU: 2})
        for name in ("guarded", "neighbour"):
            if self.mode == "dra":
                real_node.run_pod(name)
            else:
                real_node.run_pod_with_limits(name, {NVIDIA_GPU: 1})
        self.serial = real_node.serials()[int(real_node.gpu_device_nodes("guarded")[0][-1])]
        env.api.patch(f"{pods('default')}/guarded", {"metadata": {"labels": {"app": "guarded"}}})
        env.add_object(
            BUDGETS,
            "keep-training",
            spec={"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}},
        )
        until("the budget", lambda: env.api.get(f"{BUDGETS}/keep-training")["status"]["currentHealthy"])
        real_node.wait_for_phases("Ready", "Ready")

        self.drain = ("drain", self.serial, "--reason=INC-1")
        refusal = "no controller would replace (give --force to allow it): default/guarded"
        port = env.controller.history_port()
        until(
            "a preview",
            lambda: refusal in env.kubectl_gpu(*self.drain, "--dry-run", f"--local-port={port}").stderr,
        )
        assert refusal in env.kubectl_gpu(*self.drain, code=1).stderr
        assert real_node.wait_for_event("GPUEvictionBlocked") == (
            "default/guarded is not evicted (drain): no controller would replace it, and spec.force is off"
        )

    def test_it_waits_for_the_pods_disruption_budget(self, env):
        assert (
            "The request stays in effect"
            in env.kubectl_gpu(*self.drain, "--force", "--timeout=0.1", code=1).stderr
        )
        cordon = f"{CORDONS}/serial-{self.serial}"
        until("the blocker", lambda: "keep-training" in str(env.api.get(cordon).get("status")))
        (left,) = env.api.get(cordon)["status"]["pods"]
        assert left["name"] == "default/guarded"
        assert "keep-training" in left["state"]
        assert env.live_pods() == ["guarded", "neighbour"]
        assert disrupted_nodes(env) == []

    def test_it_evicts_only_that_gpus_pods(self, env, real_node):
        env.api.delete(f"{BUDGETS}/keep-training")
        assert "is drained" in env.kubectl_gpu("drain", self.serial, "--force").stdout
        assert env.live_pods() == ["neighbour"]
        assert real_node.wait_for_event("GPUPodEvicted").startswith("evicted default/guarded from")


class TestDrainInDraMode(DrainSteps):
    mode = "dra"


class TestDrainInDpMode(DrainSteps):
    mode = "dp"


def add_gpu_pod(env, node, name, volumes=(), **more):
    """Add a pod to a node with no kubelet. With no grace period, it is gone once it is evicted."""
    spec = {"nodeName": node.name, "containers": [{"name": "main", "image": "none"}]}
    spec |= {"terminationGracePeriodSeconds": 0, "volumes": list(volumes)}
    pod = env.add_object(pods("default"), name, spec=spec)
    node.allocate(name, node.allocation_result(GPU[more.pop("gpu", 0)], **more))
    user = {"resource": "pods", "name": name, "uid": pod["metadata"]["uid"]}
    path = f"/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/{name}/status"
    env.api.patch(path, {"status": {"reservedFor": [user]}})


class TestEvictionFromUnhealthyGpus(Scenario):
    def test_it_is_off_by_default(self, env):
        env.controller.start_with_policy()
        self.nodes = [env.add_node("l4:2") for _ in range(3)]
        for number, node in enumerate(self.nodes):
            node.host.fault(SLOTS[0], "overheat")
            node.launch_agent()
            add_gpu_pod(env, node, f"on-{number}", [{"name": "scratch", "emptyDir": {}}])
        add_gpu_pod(
            env,
            self.nodes[0],
            "diagnosis",
            tolerations=[{"key": "gpuyard.dev/unhealthy", "operator": "Exists"}],
        )
        add_gpu_pod(env, self.nodes[0], "neighbour", gpu=1)
        for node in self.nodes:
            node.wait_for_phases("Failed", "Ready")
        assert len(env.live_pods()) == 5

    def test_a_pod_that_would_lose_something_blocks_it(self, env):
        env.controller.change_policy(
            health={"evictPods": True}, disruption={"maxUnavailable": "30%", "cooldownSeconds": 0}
        )
        env.controller.wait_for_condition(
            "EvictionReady", "Blocked", "default/on-2: no controller would replace it"
        )
        env.controller.change_policy(disruption={"podDeletion": {"force": True}})
        env.controller.wait_for_condition(
            "EvictionReady", "Blocked", "default/on-2: it would lose an emptyDir on disk"
        )
        assert len(env.live_pods()) == 5
        assert disrupted_nodes(env) == []

    def test_the_budget_caps_it(self, env):
        env.controller.change_policy(disruption={"podDeletion": {"deleteEmptyDir": True}})
        env.controller.wait_for_condition("EvictionReady", "BudgetUsedUp", "has 1 of 1 nodes")
        (taken,) = disrupted_nodes(env)
        (self.first,) = (node for node in self.nodes if node.name == taken)
        until("one eviction", lambda: len(env.live_pods()) == 4)

    def test_the_cap_outlives_the_controller(self, env):
        env.controller.daemon.process.stop(signal.SIGKILL)
        env.controller.start()

        def waiting():
            found = parse_samples(
                env.controller.daemon.get("/metrics").text, "gpuyard_controller_disruption_waiting_nodes"
            )
            return [sample.value for sample in found]

        until("the new leader to look", lambda: waiting() and waiting()[0] >= 2)
        assert len(env.live_pods()) == 4

    def test_a_cordon_takes_the_node_out_of_the_budget(self, env):
        self.first.agent.process.stop()
        env.kubectl_gpu("cordon", self.first.serials()[0], "--reason=seen", "--timeout=0")
        until("the next", lambda: len(env.live_pods()) == 3)

    def test_it_spares_pods_that_tolerate_the_fault_or_have_another_gpu(self, env):
        env.controller.change_policy(disruption={"maxUnavailable": 3})
        env.controller.wait_for_condition("EvictionReady", "Watching")
        until("the last", lambda: env.live_pods() == ["diagnosis", "neighbour"])


def test_an_agent_that_lies_gets_no_pod_of_another_node_evicted(env):
    class Liar(BaseHTTPRequestHandler):
        def do_GET(self):
            lie = {"slot": SLOTS[0], "resource": NVIDIA_GPU, "device": "any"}
            body = json.dumps({"holders": [lie | {"pod": f"default/{name}"} for name in ("local", "victim")]})
            self.send_response(200 if self.path.startswith("/holders") else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    env.controller.start_with_policy()
    node = env.add_node("l4")
    other = env.add_node()
    port = int(node.start_agent().url().rpartition(":")[2])
    node.wait_for_phases("Ready")
    env.kubectl_gpu("cordon", node.serials()[0], "--reason=test")
    node.agent.process.stop(signal.SIGKILL)
    for name, host in (("local", node), ("victim", other)):
        spec = {"nodeName": host.name, "containers": [{"name": "main", "image": "none"}]}
        env.add_object(pods("default"), name, spec=spec | {"terminationGracePeriodSeconds": 0})
    server = env.enter_context(ThreadingHTTPServer(("127.0.0.1", port), Liar))
    Thread(target=server.serve_forever, daemon=True).start()
    env.callback(server.shutdown)
    cordon = f"{CORDONS}/serial-{node.serials()[0]}"
    env.api.patch(cordon, {"spec": {"drain": True, "force": True}})
    until("it to have been believed", lambda: "default/victim" in str(env.api.get(cordon)["status"]))
    assert env.live_pods() == ["victim"]
