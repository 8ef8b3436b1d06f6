"""An integrated GPU beside cards, with the real scheduler."""

from e2e.sandbox.manifests import request
from e2e.sandbox.names import INTEL, NEUTRAL
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario

INTEGRATED = "0000-00-02-0-0xa780"
AT_LEAST = f"device.capacity['{INTEL}'].memory.compareTo(quantity('4Gi')) >= 0"


class TestIntegratedGpu(Scenario):
    def test_it_is_in_no_gpu_class(self, env, real_node):
        env.controller.start_with_policy()
        real_node.simulate("uhd770,flex170")
        real_node.start_agent()
        env.put_gpu_class("any")
        env.wait_for_reason("Reconciled", path="/apis/gpuyard.dev/v1alpha1/gpuclasses/any")
        until(
            "the card's class",
            lambda: real_node.devices()["0000-19-00-0-0x56c0"]["attributes"]["gpuyard.dev/classes"]["string"],
        )
        assert real_node.devices()[INTEGRATED]["attributes"]["gpuyard.dev/classes"] == {"string": ""}

    def test_a_claim_for_any_gpu_does_not_get_it(self, real_node):
        real_node.run_pod("card", request(NEUTRAL))
        assert real_node.gpu_device_nodes("card") == ["dri/card2"]

    def test_it_breaks_no_memory_selector(self, real_node):
        # Only the integrated GPU is free now, so the scheduler has to try each selector on it.
        refused = {
            "any": request(NEUTRAL),
            "capacity": request(INTEL, cel=AT_LEAST),
            "attribute": request(INTEL, cel="device.attributes['gpuyard.dev'].memoryMiB >= 4096"),
        }
        for name, wanted in refused.items():
            real_node.create_pod(name, wanted)
            real_node.wait_unschedulable(name)
            assert "CEL" not in str(real_node.pod(name)["status"])
            real_node.delete_pod(name)

    def test_it_breaks_no_memory_selector_when_shared(self, env, real_node):
        env.put_layout({"vendor": "intel", "sharing": {"shares": 2}})
        until("it to be shared", lambda: f"{INTEGRATED}-share-1" in real_node.devices())
        real_node.create_pod("large", request(INTEL, cel=AT_LEAST))
        real_node.wait_unschedulable("large")

    def test_pods_that_ask_for_it_can_share_it(self, real_node):
        for name in ("one", "two"):
            real_node.run_pod(name, request(INTEL, cel="device.attributes['gpuyard.dev'].integrated"))
            assert real_node.gpu_device_nodes(name) == ["dri/card1"]
