"""A GPUClass selects GPUs by their labels, and pods claim them through its DeviceClasses."""

import pytest

from e2e.sandbox.kubeapi import CLASSES, GPU_CLASSES, Refused
from e2e.sandbox.manifests import request
from e2e.sandbox.names import GPU
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario

FAST = f"{GPU_CLASSES}/fast"


def generated(env):
    return [name.removesuffix(".class.gpuyard.dev") for name in env.names(CLASSES) if ".class." in name]


class TestGpuClass(Scenario):
    def test_it_fails_while_there_is_no_policy(self, env, real_node):
        env.controller.start()
        env.put_gpu_class(
            "fast", selector={"matchExpressions": [{"key": "tier", "operator": "In", "values": ["gold"]}]}
        )
        assert env.wait_for_reason("Failed", "ClusterPolicy", FAST)["deviceClassNames"] == []

    def test_it_starts_with_no_gpu(self, env):
        env.controller.create_policy(nodeSelector={"no": "node"})
        assert env.wait_for_reason("Reconciled", path=FAST)["matchingPhysicalGPUCount"] == 0

    def test_it_follows_an_administrators_labels(self, env, real_node):
        real_node.simulate("h100:2,flex170")
        env.put_layout({"vendor": "intel", "sharing": {"shares": 2}})
        real_node.start_agent("--mig-on-demand")
        real_node.create_pod("claim", request("fast.class.gpuyard.dev"))
        real_node.wait_unschedulable("claim")
        real_node.label_physical_gpu(1, {"tier": "gold"})
        real_node.wait_running("claim")
        until_equal(lambda: (real_node.allocated_devices("claim"), len(generated(env))), ([GPU[1]], 16))

    def test_its_filters_choose_its_device_classes(self, env):
        env.put_gpu_class(
            "everything", partitionFilter={"allow": ["2g.20gb"]}, sharingFilter={"deny": ["mps"]}
        )
        env.put_gpu_class("fast", partitionFilter={"deny": ["7g.80gb"], "allow": ["7g.80gb"]})
        wanted = ["everything.2g.20gb", "everything", "everything.time-slicing", "fast", "fast.mps"]
        until("the classes", lambda: generated(env) == wanted)

    def test_a_pod_can_ask_for_it_as_an_extended_resource(self, real_node):
        resources = {
            "class.gpuyard.dev/everything.2g.20gb": 1,
            "class.gpuyard.dev/everything.time-slicing": 1,
        }
        real_node.run_pod_with_limits("plain", resources)
        assert real_node.gpu_device_nodes("plain") == ["dri/card1", "nvidia0"]
        assert real_node.mig_instances() == [(14, 4)]

    def test_a_lost_gpu_still_counts_in_its_status(self, env, real_node):
        real_node.host.fault(real_node.host.machine.cards[1].address, "lost")
        real_node.wait_for_phases("Ready", "Lost", "Ready")
        status = env.wait_for_reason("Reconciled", path=FAST)
        assert status.keys() == {"matchingPhysicalGPUCount", "deviceClassNames", "conditions"}
        assert status["matchingPhysicalGPUCount"] == 1
        assert len(status["deviceClassNames"]) == 2

    def test_it_does_not_take_over_anothers_device_class(self, env):
        env.add_object(CLASSES, "taken.class.gpuyard.dev", spec={})
        env.put_gpu_class("taken", selector={"matchLabels": {"tier": "none"}})
        env.wait_for_reason("Failed", "gpuyard did not make it", f"{GPU_CLASSES}/taken")

    def test_its_device_classes_go_with_it(self, env):
        env.api.delete(GPU_CLASSES)
        until("its classes to go", lambda: generated(env) == ["taken"])


def test_a_class_that_breaks_a_rule_is_refused(env):
    for name, term, why in (
        ("a", {"operator": "In"}, "need values"),
        ("a", {"operator": "Exists", "values": ["b"]}, "take none"),
        ("a.b", {"operator": "Exists"}, "no dot"),
    ):
        with pytest.raises(Refused, match=why):
            env.put_gpu_class(name, selector={"matchExpressions": [{"key": "tier", **term}]})
