"""A GPU with a warning stays in service, is offered last, and leaves service if the policy says so."""

import json

from e2e.sandbox.names import GPU, NVIDIA_GPU, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario


class TestANarrowLink(Scenario):
    def test_it_warns_with_evidence_and_an_action(self, env, real_node):
        env.controller.start_with_policy()
        real_node.simulate("h100:2")
        real_node.start_agent()
        until("both GPUs", lambda: len(real_node.physical_gpus()) == 2)
        real_node.host.fault(SLOTS[0], "pcie-width=8")
        assert SLOTS[0] in real_node.wait_for_event("GPUWarning")
        (warning,) = until("the warning", lambda: real_node.physical_gpus()[0]["status"].get("warnings"))
        assert (warning["kind"], warning["action"]) == ("PCIeLinkNarrow", "Inspect")
        assert "x8" in warning["evidence"]
        assert real_node.metric_values("gpuyard_gpu_warning") == [1]
        assert real_node.metric_values("gpuyard_gpu_healthy") == [1, 1]

    def test_the_scheduler_takes_the_other_gpu_first(self, real_node):
        def order():
            (published,) = real_node.api.slices(real_node.name)
            return [device["name"] for device in published["spec"]["devices"]]

        until("the warned GPU to be last", lambda: order() == [GPU[1], GPU[0]])
        real_node.run_pod("first")
        assert real_node.gpu_device_nodes("first") == ["nvidia1"]

    def test_the_policy_can_promote_it(self, real_node):
        real_node.restart_agent("--policy-config", json.dumps({"promote_warnings": ["PCIeLinkNarrow"]}))
        real_node.wait_for_device_taints({GPU[0]: {"gpuyard.dev/unhealthy": "PCIeLinkNarrow"}})
        real_node.host.fault(SLOTS[0], "clear")
        real_node.wait_for_device_taints({})


def test_the_device_plugin_prefers_the_gpu_without_a_warning(real_node):
    real_node.simulate("h100:2")
    real_node.start_agent("--mode=dp")
    real_node.wait_for_allocatable({NVIDIA_GPU: 2})
    real_node.host.fault(SLOTS[0], "remap-pending")
    assert SLOTS[0] in real_node.wait_for_event("GPUWarning")
    real_node.run_pod_with_limits("plain", {NVIDIA_GPU: 1})
    assert real_node.gpu_device_nodes("plain") == ["nvidia1"]
