"""Pods that were written for NVIDIA's device plugin, on nodes in `dra` mode."""

import json
import shlex

from e2e.sandbox.kubeapi import CLASSES
from e2e.sandbox.names import NVIDIA, NVIDIA_GPU, SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.simulator.partitions import write_mig

PRODUCT = "nvidia.com/gpu.product"
CONFIG_LABEL = "nvidia.com/device-plugin.config"
HALF = "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb"
SHARED = "nvidia.com/gpu.shared"
OWN_CLASS = "gpu.nvidia.gpuyard.dev"


def on_product(product):
    term = {"matchExpressions": [{"key": PRODUCT, "operator": "In", "values": [product]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": required}}


def resources_by_class(env):
    specs = {item["metadata"]["name"]: item["spec"] for item in env.api.get(CLASSES)["items"]}
    resources = {name: spec.get("extendedResourceName", "") for name, spec in specs.items()}
    return {name: resource for name, resource in resources.items() if resource.startswith("nvidia.com/")}


def cause(env, pod):
    return json.loads(env.kubectl_gpu("explain", pod, "-ojson", code=3).stdout)["cause"]


class TestMigSingle(Scenario):
    def test_the_resource_moves_to_its_own_class_with_the_first_mig_instance(self, env, real_node):
        env.controller.start_with_policy()
        until_equal(lambda: resources_by_class(env), {NVIDIA: NVIDIA_GPU})
        real_node.simulate("h100")
        write_mig(real_node.host.root, SLOTS[0], [(9, 0, [3]), (9, 4, [3])])
        real_node.start_agent()
        until_equal(lambda: resources_by_class(env), {OWN_CLASS: NVIDIA_GPU})
        real_node.wait_for_labels({PRODUCT: HALF})

    def test_each_mig_instance_runs_one_pod_and_serves_no_claim_for_a_whole_gpu(self, env, real_node):
        real_node.create_pod("whole")
        real_node.wait_unschedulable("whole")
        for name in "ab":
            real_node.create_pod_with_limits(name, {NVIDIA_GPU: 1}, **on_product(HALF))
        for name in "ab":
            real_node.wait_running(name)
        assert real_node.shell("a", "ls /dev/nvidia-caps") != real_node.shell("b", "ls /dev/nvidia-caps")
        real_node.create_pod_with_limits("c", {NVIDIA_GPU: 1}, **on_product(HALF))
        real_node.wait_unschedulable("c")
        assert cause(env, "c") == "AllInUse"


class TestTimeSliced(Scenario):
    def test_as_many_replicas_run_as_the_config_has(self, env, real_node, tmp_path):
        for name, renames in (("plain", False), ("renamed", True)):
            resources = [{"name": NVIDIA_GPU, "replicas": 3 + renames}]
            sharing = {"timeSlicing": {"renameByDefault": renames, "resources": resources}}
            (tmp_path / "configs").mkdir(exist_ok=True)
            (tmp_path / "configs" / name).write_text(json.dumps({"version": "v1", "sharing": sharing}))
        env.controller.start_with_policy()
        real_node.simulate("l4")
        real_node.set_labels({CONFIG_LABEL: "plain"})
        env.callback(real_node.set_labels, {CONFIG_LABEL: None})
        real_node.start_agent(f"--device-plugin-configs={tmp_path / 'configs'}")
        real_node.wait_for_labels({PRODUCT: "NVIDIA-L4-SHARED"})
        for name, count in (("two", 2), ("one", 1)):
            real_node.create_pod_with_limits(name, {NVIDIA_GPU: count}, **on_product("NVIDIA-L4-SHARED"))
        for name in ("two", "one"):
            real_node.wait_running(name)
        assert real_node.gpu_device_nodes("two") == ["nvidia0"]
        real_node.create_pod_with_limits("more", {NVIDIA_GPU: 1})
        real_node.wait_unschedulable("more")
        real_node.delete_pod("more")

    def test_a_renamed_replica_goes_only_to_its_own_name_beside_the_running_pods(self, env, real_node):
        real_node.set_labels({CONFIG_LABEL: "renamed"})
        wanted = {OWN_CLASS: NVIDIA_GPU, "gpu.shared.nvidia.gpuyard.dev": SHARED}
        until_equal(lambda: resources_by_class(env), wanted)
        real_node.wait_for_labels({PRODUCT: "NVIDIA-L4"})
        real_node.create_pod_with_limits("exclusive", {NVIDIA_GPU: 1})
        real_node.wait_unschedulable("exclusive")
        real_node.run_pod_with_limits("shared", {SHARED: 1}, **on_product("NVIDIA-L4"))
        real_node.create_pod_with_limits("more", {SHARED: 1})
        real_node.wait_unschedulable("more")
        assert real_node.pod("two")["status"]["containerStatuses"][0]["restartCount"] == 0
        assert real_node.gpu_device_nodes("two") == ["nvidia0"]


class TestWithoutTheGate(Scenario):
    gates = "off"

    def test_the_pending_pod_is_named_with_one_cure(self, env, real_node):
        env.controller.start_with_policy()
        real_node.simulate("l4")
        real_node.start_agent()
        real_node.wait_for_phases("Ready")
        env.controller.wait_for_condition("DeviceClassesReady", "Applied")
        real_node.create_pod_with_limits("old", {NVIDIA_GPU: 1})
        real_node.wait_unschedulable("old")
        cures = set()
        for command in (["status"], ["doctor"], ["explain", "old"]):
            said = env.kubectl_gpu(*command, code=3).stdout
            assert "default/old" in said
            assert "because the feature gate DRAExtendedResource is off" in said
            cures.update(line for line in said.splitlines() if line.startswith("kubectl patch"))
        (self.cure,) = cures

    def test_the_cure_runs_it(self, env, real_node):
        real_node.agent.process.stop()
        env.cluster.kubectl(*shlex.split(self.cure)[1:])
        # The DaemonSet would now replace the agent with one that has the policy's new mode.
        until("the new mode", lambda: '"dp"' in str(env.controller.agent_pod_spec()).replace("\\", ""))
        real_node.start_agent("--mode=dp")
        real_node.wait_running("old")
        assert "DRAExtendedResource" not in env.kubectl_gpu("status").stdout
