"""gpuyard beside DaemonSets that are named and switched like those of NVIDIA's GPU Operator."""

import json

import pytest

from e2e.sandbox.kubeapi import pods
from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.simulator.partitions import write_mig
from tests.support.other_stacks import DISCOVERY, DRIVER, MIG_MANAGER, NAMES, PLUGIN, operand

DAEMON_SETS = "/apis/apps/v1/namespaces/default/daemonsets"
MODE, MARK = "gpuyard.dev/mode", "gpuyard.dev/observed-for"
OBSERVED, RELEASED = {MODE: "none", MARK: "nvidia"}, {MODE: None, MARK: None}
PRODUCT, LAYOUT = "nvidia.com/gpu.product", "nvidia.com/mig.config"
HALVES = [(9, 0), (9, 4)]


@pytest.fixture(scope="class")
def operator(env):
    for switch in NAMES:
        env.api.create(DAEMON_SETS, operand(switch, namespace="default"))
    yield
    env.api.delete(DAEMON_SETS)

    def end_pods():  # Their node has no kubelet to end them.
        env.api.delete(pods("default"), gracePeriodSeconds="0")
        return not env.names(pods("default"))

    until("the operator's pods to go", end_pods)


def pods_on(env, node):
    listed = env.api.get(pods("default"), fieldSelector=f"spec.nodeName={node.name}")["items"]
    return {pod["metadata"]["labels"]["app"]: pod["metadata"] for pod in listed}


def other_stack_findings(env, code):
    listed = json.loads(env.kubectl_gpu("doctor", "-ojson", code=code).stdout)["findings"]
    return [finding for finding in listed if finding["check"] == "other-stack"]


class TestBesideAnOperator(Scenario):
    def test_the_agents_are_told_of_the_operator(self, env, operator):
        self.flag = f"--operator-switches={PLUGIN},{MIG_MANAGER}"
        until("the flag", lambda: self.flag in env.controller.agent_pod_spec()["containers"][0]["args"])

    def test_a_new_nodes_agent_reads_the_gpus_and_changes_nothing_before_any_label(self, env):
        env.controller.daemon.process.stop()
        self.node = env.add_node()
        host = self.node.simulate("h100", driver_root="/run/nvidia/driver")
        write_mig(host.root, SLOTS[0], [(profile, start, [3]) for profile, start in HALVES])
        status = {"allocatable": {"pods": "110"}, "conditions": [{"type": "Ready", "status": "True"}]}
        env.api.patch(f"{self.node.path}/status", {"status": status})
        self.node.set_labels({PRODUCT: "theirs", LAYOUT: "all-disabled"})
        env.callback(self.node.delete_slices)
        self.node.launch_agent(self.flag, "--wait-for-operator")

        def partitions():
            return [
                gpu["status"]["currentState"]["partition"]["instances"] for gpu in self.node.physical_gpus()
            ]

        until_equal(
            lambda: [[each["profile"] for each in found] for found in partitions()], [["3g.40gb"] * 2]
        )
        assert self.node.devices() == {}

    def test_the_controller_labels_the_node_and_says_so(self, env):
        self.node.set_labels(dict.fromkeys(NAMES, "true"))
        env.controller.start()
        self.node.wait_for_labels(OBSERVED | {"gpuyard.dev/gpu.count": "1", PRODUCT: "theirs"})
        self.node.wait_for_management_states("Excluded")
        env.controller.wait_for_condition("NodesTakenOver", "OperatorRunning", "1 node is only observed")
        assert "`kubectl gpu migrate`" in env.kubectl_gpu("status").stdout

    def test_the_label_goes_only_after_the_plugins_pod(self, env):
        until_equal(lambda: pods_on(env, self.node).keys(), set(NAMES.values()))
        self.node.set_labels({PLUGIN: "false"})
        until("the pod to be deleted", lambda: "deletionTimestamp" in pods_on(env, self.node)[NAMES[PLUGIN]])
        assert OBSERVED.items() <= self.node.labels().items()
        env.api.delete(pods("default"), labelSelector=f"app={NAMES[PLUGIN]}", gracePeriodSeconds="0")
        self.node.wait_for_labels(RELEASED)

    def test_doctor_names_what_still_runs_and_gpuyard_does_not_fight_it(self, env):
        until_equal(lambda: len(self.node.devices()), 2)
        self.node.wait_for_management_states("Unclaimed")
        env.cluster.kubectl("delete", "daemonset", NAMES[DRIVER], "-n", "default", "--cascade=orphan")
        found = other_stack_findings(env, code=3)
        assert [finding["result"] for finding in found] == ["failed", "failed", "ok"]
        running = pods_on(env, self.node)
        for finding, switch in zip(found, (MIG_MANAGER, DISCOVERY, DRIVER), strict=True):
            assert f"default/{running[NAMES[switch]]['name']} on {self.node.name}" in finding["message"]
        assert self.node.labels()[PRODUCT] == "theirs"
        assert self.node.mig_instances() == HALVES

        for finding in found[:2]:
            env.cluster.kubectl(*finding["fix"].split()[1:])
        self.node.wait_for_labels({PRODUCT: "NVIDIA-H100-80GB-HBM3", f"{LAYOUT}.state": "success"})
        assert self.node.mig_instances() == []

    def test_a_removed_operator_and_a_teardown_take_only_our_labels_with_them(self, env):
        self.node.stop_agents()
        # The taint keeps the plugin's pods, which no kubelet would end, off these nodes.
        ours, pinned = env.add_node(), env.add_node()
        for node, labels in ((pinned, {MODE: "none"}), (ours, {})):
            env.api.patch(node.path, {"spec": {"taints": [{"key": "test", "effect": "NoSchedule"}]}})
            node.set_labels(labels | {PLUGIN: "true"})
        ours.wait_for_labels(OBSERVED)
        env.api.delete(f"{DAEMON_SETS}/{NAMES[PLUGIN]}")
        ours.wait_for_labels(RELEASED | {PLUGIN: "true"})
        until("the condition to go", lambda: "NodesTakenOver" not in env.controller.conditions())

        env.api.create(DAEMON_SETS, operand(PLUGIN, namespace="default"))
        ours.wait_for_labels(OBSERVED)
        env.controller.delete_policies()
        assert ours.labels() == {PLUGIN: "true"}
        assert pinned.labels() == {PLUGIN: "true", MODE: "none"}
