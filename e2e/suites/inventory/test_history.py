"""The history, from real journals."""

import json
import signal
import time

import pytest

from e2e.sandbox.chart import NAMESPACE
from e2e.sandbox.controller_env import entries_of_kind
from e2e.sandbox.fork_server import EntryPoint
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.manifests import request
from e2e.sandbox.names import FLEX, GPU, I915, INTEL, NVIDIA, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import DEVICES_ANNOTATION
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.inventory.serial_records import rfc3339


def stop_for_a_gap(*nodes, how=signal.SIGTERM):
    """An agent that is back within a second has handed over, and records no gap."""
    for node in nodes:
        node.agent.process.stop(how)
    stopped = time.monotonic()
    until("a second to have passed", lambda: time.monotonic() > stopped + 1)


class TestGpuMovedBetweenNodes(Scenario):
    def test_its_old_placement_ends_when_the_new_one_starts(self, env):
        env.controller.start_with_policy()
        self.first = env.add_node("h100:2", "aws:///us-east-1a/i-0abc")
        self.second = env.add_node("h100:2")
        (self.moved, _) = self.first.serials()
        (displaced, _) = self.second.serials()
        for node in (self.first, self.second):
            node.start_agent()
            env.controller.history(gpu=node.serials()[0])

        # Both are off, and the first stays off, so it cannot say that its GPU has gone.
        stop_for_a_gap(self.first, self.second)
        with self.first.host.change() as source, self.second.host.change() as target:
            target.cards[0].nvml = source.cards.pop(0).nvml
        self.uuid = self.second.host.machine.cards[0].nvml["uuid"]
        self.second.start_agent()
        entries = env.controller.history(
            lambda found: len(entries_of_kind(found, "placement")) == 2, gpu=self.moved
        )
        before, after = entries_of_kind(
            entries, "placement", "cluster", "node", "machine", "slot", "start", "end"
        )
        assert before[:4] == ("east", self.first.name, "i-0abc", SLOTS[0])
        assert after[:4] == ("east", self.second.name, None, SLOTS[0])
        assert before[5] == after[4]
        assert after[5] is None
        assert (
            f"replaced: {displaced} -> {self.moved}"
            in env.controller.query_with_plugin("history", displaced, "--since=1h").stdout
        )

    def test_the_first_nodes_downtime_is_a_gap_not_a_fault(self, env):
        self.first.start_agent()
        entries = env.controller.history(
            lambda found: (self.first.name,) in entries_of_kind(found, "gap", "node"), gpu=self.moved
        )
        (gap,) = (entry for entry in entries if (entry["kind"], entry["node"]) == ("gap", self.first.name))
        assert gap["reason"] == "the agent was not running"
        assert gap["start"] == entries[0]["end"]
        assert not entries_of_kind(entries, "fault")

    def test_find_names_its_new_node(self, env):
        (found,) = json.loads(
            env.controller.query_with_plugin("find", self.uuid[:12].upper(), "-o", "json").stdout
        )["gpus"]
        assert found["node"] == self.second.name
        assert found["serial"] == self.moved
        assert found["present"] is True

    def test_its_history_outlives_both_nodes(self, env):
        for node in (self.first, self.second):
            node.agent.process.stop()
        env.controller.daemon.process.stop(signal.SIGKILL)
        for node in (self.first, self.second):
            env.api.delete(node.path)
        env.controller.start()
        env.controller.history(lambda found: all(entry["end"] for entry in found), gpu=self.moved)
        header, row = env.controller.query_with_plugin("find", self.moved).stdout.splitlines()
        assert header.split() == ["SERIAL", "UUID", "NODE", "MACHINE", "CHASSIS", "SLOT", "STATE"]
        assert row.split()[:8] == [
            self.moved,
            self.uuid,
            self.second.name,
            "-",
            "-",
            SLOTS[0],
            "last",
            "seen",
        ]


class TestQueries(Scenario):
    def test_the_times_are_the_controllers(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("gb200:4,flex170")
        self.node.start_agent(command=[EntryPoint("e2e.suites.inventory.agent_fast_clock:main")])
        self.chassis = self.node.host.machine.cards[0].nvml["chassis_serial"]
        # The times are the controller's, though this node's clock is hours ahead.
        env.controller.history(
            lambda found: found and found[-1]["start"] <= rfc3339(time.time()), chassis=self.chassis
        )

    def test_a_gpu_can_be_named_in_several_ways(self, env):
        assert "carries 2 GPUs" in env.controller.query_with_plugin("find", self.node.serials()[0]).stdout
        assert (
            env.controller.query_with_plugin("history", "--chassis", self.chassis).stdout.count(
                "NVIDIA GB200"
            )
            == 4
        )
        assert (
            "Flex 170" in env.controller.query_with_plugin("history", f"{self.node.name}/{SLOTS[4]}").stdout
        )

    def test_a_bad_query_says_what_is_wrong(self, env):
        for arguments, code, complaint in (
            (("find", "GPU-"), 1, "is the start of more than one GPU"),
            (("find", "'; DROP TABLE x; --%"), 1, "the history has no GPU '; DROP"),
            (("history", "--pod=train"), 1, "no GPU use by the pod default/train"),
            (("history", "x", "--since=soon"), 2, "a duration such as 30d"),
            (("history",), 2, "give one of"),
        ):
            done = env.controller.query_with_plugin(*arguments)
            assert done.returncode == code
            assert complaint in done.stderr
            assert done.stdout == ""


def test_a_journal_is_read_only_with_a_permitted_token_for_that_node(env):
    node = env.add_node("l4")
    agent = node.start_agent()

    def status(account, audience):
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token"
        token = env.api.create(path, {"spec": {"audiences": audience}})["status"]["token"]
        return agent.get("/journal", headers={"Authorization": f"Bearer {token}"}).status_code

    here = [f"gpuyard.dev/journal/{node.name}"]
    assert agent.get("/journal").status_code == 401
    assert (
        status("gpuyard-controller", []) == status("gpuyard-controller", ["gpuyard.dev/journal/other"]) == 401
    )
    assert status("default", here) == status("gpuyard-agent", here) == 403
    assert status("gpuyard-controller", here) == 200


def gpu_uuids(node):
    return [card.nvml.get("uuid") for card in node.host.machine.cards]


@pytest.fixture(scope="class")
def real_node(env, shared_kubelet):
    env.controller.start_with_policy()
    node = env.add_node("h100:2,flex170", sandbox=shared_kubelet)
    # The agent polls so seldom that it cannot have seen a short job that way.
    node.start_agent("--rescan-interval=60")
    yield node
    node.set_mode(None)


class TestPodAttribution(Scenario):
    def test_a_pod_with_a_claim_is_annotated(self, env, real_node):
        self.uuids = gpu_uuids(real_node)
        env.cluster.kubectl("label", "namespace", "default", "resource.kubernetes.io/admin-access=true")
        real_node.run_pod("monitor", request(allocationMode="All", adminAccess=True))
        real_node.run_pod("train", request(count=2), request(INTEL, "media"))
        real_node.wait_for_devices_annotation("train", {INTEL: [FLEX[2]], NVIDIA: sorted(self.uuids[:2])})
        self.uids = [real_node.pod("train")["metadata"]["uid"]]
        real_node.delete_pod("train")

    def test_a_pod_of_the_device_plugin_is_annotated(self, real_node):
        real_node.set_mode("dp")
        real_node.wait_for_allocatable({NVIDIA_GPU: 2, I915: 1})
        for _ in range(2):
            real_node.run_pod_with_limits("train", {NVIDIA_GPU: 2, I915: 1})
            real_node.wait_for_devices_annotation(
                "train", {I915: ["card1-0"], NVIDIA_GPU: sorted(self.uuids[:2])}
            )
            real_node.wait_for_management_states(*["Managed"] * 3)
            self.uids.append(real_node.pod("train")["metadata"]["uid"])
            real_node.delete_pod("train")

    def test_pods_of_one_name_are_remembered_by_uid(self, env):
        entries = env.controller.history(
            lambda found: len(entries_of_kind(found, "hold")) >= 3 and found[-1]["end"], gpu=self.uuids[0]
        )
        assert entries_of_kind(entries, "hold", "pod", "podUID", "resource") == [
            ("default/train", uid, resource)
            for uid, resource in zip(self.uids, (NVIDIA, NVIDIA_GPU, NVIDIA_GPU), strict=True)
        ]
        until_equal(lambda: len(entries_of_kind(env.controller.history(pod="default/train"), "hold")), 9)

    def test_a_pod_with_admin_access_is_not_annotated(self, real_node):
        assert DEVICES_ANNOTATION not in real_node.pod("monitor")["metadata"].get("annotations", {})


class TestControllerDowntime(Scenario):
    def test_short_jobs_are_recorded_with_their_workload(self, env, real_node):
        env.controller.history(gpu=gpu_uuids(real_node)[0])
        env.controller.daemon.process.stop(signal.SIGKILL)
        for name in ("brief", "warm-up"):
            env.api.create(
                claims("default"),
                {"metadata": {"name": name}, "spec": {"devices": {"requests": [request()]}}},
            )

        def pod(name, script, *, init):
            plain = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", script]}
            with_gpu = plain | {"name": "gpu", "resources": {"claims": [{"name": "gpu"}]}}
            containers = (
                {"initContainers": [with_gpu], "containers": [plain]} if init else {"containers": [with_gpu]}
            )
            return containers | {
                "restartPolicy": "Never",
                "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
            }

        jobs = "/apis/batch/v1/namespaces/default/jobs"
        env.add_object(jobs, "brief", spec={"template": {"spec": pod("brief", "sleep 1", init=False)}})
        env.api.create(
            pods("default"), {"metadata": {"name": "warm-up"}, "spec": pod("warm-up", "true", init=True)}
        )
        until(
            "both",
            lambda: (
                [p["status"]["phase"] for p in env.api.get(pods("default"))["items"]] == ["Succeeded"] * 2
            ),
        )
        brief = env.api.get(pods("default"))["items"][0]["metadata"]
        real_node.wait_for_devices_annotation(brief["name"], None)
        env.api.delete(pods("default"))

        env.controller.start()
        entries = env.controller.history(lambda found: found[0]["end"], pod=f"default/{brief['name']}")
        assert entries_of_kind(entries, "hold", "podUID", "workload") == [(brief["uid"], "Job/brief")]
        assert len(entries_of_kind(env.controller.history(pod="default/warm-up"), "hold")) == 1

    def test_a_pods_history_shows_what_befell_its_gpu(self, env, real_node):
        real_node.run_pod("unlucky")
        (slot,) = entries_of_kind(env.controller.history(pod="default/unlucky"), "hold", "slot")[0]
        real_node.host.fault(slot, "lost")
        stop_for_a_gap(real_node, how=signal.SIGKILL)
        real_node.start_agent()
        env.controller.history(
            lambda found: entries_of_kind(found, "fault") and entries_of_kind(found, "gap"),
            pod="default/unlucky",
        )
        rows = env.controller.query_with_plugin("history", "--pod=unlucky").stdout.splitlines()[1:]
        assert {row.split()[2] for row in rows} == {"hold", "gap", "fault"}


def test_an_idle_agent_sends_only_its_watches(env, real_node):
    """All of the agent's intervals are short, and so is the time for which it trusts a token."""
    no_token_cache = EntryPoint("e2e.suites.inventory.agent_no_token_cache:main")
    flags = "--pod-mapper-interval=0.05", "--rescan-interval=0.1", "--api-timeout=2"
    real_node.restart_agent(*flags, command=[no_token_cache])
    real_node.run_pod("train")
    env.controller.history(pod="default/train")

    def is_quiet_while_its_journal_is_read():
        env.cluster.audit.read_new()
        asked = []
        seen = len(env.controller.history(pod="default/train"))
        real_node.host.fault(SLOTS[0], f"xid={xids.pop()}")  # This Xid is only recorded.
        env.controller.history(lambda found: len(found) > seen, pod="default/train")
        until(
            "every watch to be renewed",
            lambda: asked.extend(env.cluster.audit.read_new()) or verbs(asked).count("watch") > 6,
        )
        return set(verbs(asked)) == {"watch"}

    def verbs(asked):
        return [request.verb for request in asked if request.account == "gpuyard-agent"]

    xids = [13, 31, 43, 45]
    assert any(is_quiet_while_its_journal_is_read() for _ in range(len(xids)))


def test_a_pod_that_is_deleted_by_force_as_it_starts_is_remembered(env, real_node):
    """The kubelet never lists it, and its claim has gone before the agent could ask."""
    real_node.wait_for_devices([*GPU[:2], FLEX[2]])
    spec = {"schedulingGates": [{"name": "test"}], "containers": [{"name": "main", "image": "none"}]}
    uid = env.add_object(pods("default"), "brief", spec=spec)["metadata"]["uid"]
    claim = real_node.allocate("brief", GPU[0])
    path = f"{claims('default')}/brief"
    reserved = {"reservedFor": [{"resource": "pods", "name": "brief", "uid": uid}]}
    env.api.patch(f"{path}/status", {"status": reserved})
    assert not real_node.prepare(claim).error
    env.api.delete(path)
    env.controller.history(
        lambda found: entries_of_kind(found, "hold", "pod", "end") == [("default/brief", None)],
        gpu=gpu_uuids(real_node)[0],
    )
    real_node.unprepare(claim)
    env.controller.history(lambda found: found and all(entry["end"] for entry in found), pod="default/brief")
