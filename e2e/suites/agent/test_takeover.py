"""The agent takes a node over from a vendor's DRA driver or device plugin."""

import socket

from e2e.sandbox.kubeapi import SLICES
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA
from e2e.sandbox.waiting import until
from e2e.suites.agent.node_stand_ins import PodResources, VendorDriver
from e2e.suites.scenario import Scenario


def from_device_plugin(resource, device):
    return {"devices": [{"resource_name": resource, "device_ids": [device]}]}


def from_claim(claim, driver, device):
    held = {"driver_name": driver, "device_name": device, "cdi_devices": [{"name": "vendor.example/gpu=0"}]}
    return {
        "dynamic_resources": [
            {"claim_name": claim["name"], "claim_namespace": claim["namespace"], "claim_resources": [held]}
        ]
    }


def test_a_node_is_taken_over_from_another_driver_under_a_running_pod(real_node):
    real_node.simulate("h100:2,flex170")
    with VendorDriver(real_node, minor=0) as vendor:
        until("the kubelet to register it", lambda: vendor.registered)
        theirs = real_node.api.create(SLICES, vendor.slice)
        real_node.run_pod("old")
        real_node.launch_agent()
        assert real_node.wait_for_response(f"another plugin serves {NVIDIA}").status_code == 503
        assert "any-name.sock" in real_node.wait_for_event("DriverNameInUse")
        real_node.wait_for_devices(["gpu-0", FLEX[2]])
        assert theirs["metadata"] in [item["metadata"] for item in real_node.api.slices(real_node.name)]
        assert list(real_node.sandbox.kubelet_root.glob(f"plugins_registry/{NVIDIA}*")) == []

    real_node.agent.wait_ready()
    real_node.wait_for_devices([GPU[1], FLEX[2]])
    assert f"pod {real_node.namespace}/old, which got gpu-0" in real_node.wait_for_event("GPUWithheld")
    assert real_node.namespace not in real_node.wait_for_response("is withheld").text
    real_node.run_pod("new")
    assert real_node.gpu_device_nodes("old") == ["nvidia0"]
    assert real_node.gpu_device_nodes("new") == ["nvidia1"]
    real_node.delete_pod("old")
    real_node.wait_for_devices([*GPU[:2], FLEX[2]])


class TestCompetingDriver(Scenario):
    def test_a_dead_drivers_socket_is_ignored(self, bare_node):
        bare_node.simulate("h100")
        self.registry = bare_node.sandbox.kubelet_root / "plugins_registry"
        self.registry.mkdir()
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(self.registry / f"{NVIDIA}-reg.sock"))
        bare_node.start_agent()
        bare_node.wait_for_devices(GPU[:1])

    def test_the_agent_steps_back_while_a_later_driver_runs(self, bare_node):
        with VendorDriver(bare_node, minor=0):
            bare_node.wait_for_response("another plugin serves")
            assert until("it to deregister", lambda: not list(self.registry.glob(f"{NVIDIA}-*-reg.sock")))
        until("it to register again", lambda: list(self.registry.glob(f"{NVIDIA}-*-reg.sock")))


def test_gpus_from_a_device_plugin_are_withheld_until_their_pods_end(bare_node):
    host = bare_node.simulate("h100:2,flex170:2")
    held = {
        "a": from_device_plugin("nvidia.com/gpu", host.machine.cards[1].nvml["uuid"]),
        "b": from_device_plugin("gpu.intel.com/i915", "card1-0"),
        "c": from_device_plugin("nvidia.com/mig-1g.10gb", "MIG-of-who-knows-which"),
    }
    with PodResources(bare_node.sandbox, **held) as kubelet:
        bare_node.start_agent()
        bare_node.wait_for_devices([FLEX[3]])
        del kubelet.containers["c"]
        bare_node.wait_for_devices([GPU[0], FLEX[3]])
        assert "another plugin prepared" in bare_node.prepare(bare_node.allocate("early", GPU[1])).error
        kubelet.containers = {}
        bare_node.wait_for_devices(GPU[:2] + FLEX[2:4])
    published = [line["devices"] for line in bare_node.agent.logs() if line["msg"] == "published"]
    assert published[:2] == [[FLEX[3]], [GPU[0]]]


def test_prepare_asks_the_kubelet_again_while_a_device_plugin_is_on_the_node(bare_node):
    host = bare_node.simulate("h100")
    (bare_node.sandbox.kubelet_root / "device-plugins").mkdir()
    (bare_node.sandbox.kubelet_root / "device-plugins/nvidia-gpu.sock").touch()
    with PodResources(bare_node.sandbox) as kubelet:
        bare_node.start_agent("--rescan-interval=600")
        assert not bare_node.prepare(
            bare_node.allocate("first", bare_node.allocation_result(GPU[0], adminAccess=True))
        ).error
        kubelet.containers = {
            "quick": from_device_plugin("nvidia.com/gpu", host.machine.cards[0].nvml["uuid"])
        }
        assert "another plugin prepared" in bare_node.prepare(bare_node.allocate("a", GPU[0])).error


def test_nothing_is_withheld_for_an_admin_claim_or_for_a_device_name_of_ours(bare_node):
    bare_node.simulate("h100,flex170")
    monitor = bare_node.allocate("monitor", bare_node.allocation_result("gpu-0", adminAccess=True))
    video = bare_node.allocate("video", bare_node.allocation_result(FLEX[1], INTEL))
    with PodResources(
        bare_node.sandbox, a=from_claim(monitor, NVIDIA, "gpu-0"), b=from_claim(video, INTEL, FLEX[1])
    ):
        bare_node.start_agent()
        bare_node.wait_for_devices([GPU[0], FLEX[1]])
        assert (
            "another plugin prepared"
            in bare_node.prepare(
                bare_node.allocate("twin", bare_node.allocation_result(FLEX[1], INTEL)), INTEL
            ).error
        )
        assert not bare_node.prepare(video, INTEL).error


def test_the_first_prepare_does_not_trust_what_a_starting_kubelet_said(bare_node):
    bare_node.simulate("h100")
    old = bare_node.allocate("old", "gpu-0")
    with PodResources(bare_node.sandbox) as kubelet:
        bare_node.start_agent("--rescan-interval=600")
        kubelet.containers = {"old": from_claim(old, NVIDIA, "gpu-0")}
        assert "another plugin prepared" in bare_node.prepare(bare_node.allocate("new", GPU[0])).error


def test_nothing_is_published_before_the_kubelet_has_listed_its_pods_devices(bare_node):
    bare_node.simulate("h100")
    (bare_node.sandbox.kubelet_root / "pods").mkdir()
    bare_node.start_agent()
    bare_node.wait_for_response("the kubelet does not answer")
    assert "not known which GPUs other pods hold" in bare_node.prepare(bare_node.allocate("a", GPU[0])).error
    assert bare_node.devices() == {}
    with PodResources(bare_node.sandbox):
        bare_node.wait_for_devices(GPU[:1])


def test_a_restarted_kubelets_empty_list_does_not_free_a_gpu_in_use(bare_node):
    bare_node.simulate("flex170:2")
    with PodResources(bare_node.sandbox, old=from_device_plugin("gpu.intel.com/i915", "card1-0")):
        bare_node.start_agent()
        bare_node.wait_for_devices([FLEX[1]])
    with PodResources(bare_node.sandbox) as restarted:
        until("it to be asked a few times", lambda: restarted.calls > 3)
        assert bare_node.devices().keys() == {FLEX[1]}
