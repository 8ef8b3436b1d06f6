import socket

from e2e.sandbox.kubeapi import SLICES
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA
from e2e.sandbox.waiting import until
from e2e.suites.agent.node_stand_ins import PodResources, VendorDriver


def from_device_plugin(resource, device):
    return {"devices": [{"resource_name": resource, "device_ids": [device]}]}


def from_claim(claim, driver, device):
    held = {"driver_name": driver, "device_name": device, "cdi_devices": [{"name": "vendor.example/gpu=0"}]}
    return {
        "dynamic_resources": [
            {"claim_name": claim["name"], "claim_namespace": claim["namespace"], "claim_resources": [held]}
        ]
    }


def test_a_node_is_taken_over_from_another_driver_under_a_running_pod(real):
    real.simulate("h100:2,flex170")
    with VendorDriver(real, minor=0) as vendor:
        until("the kubelet to register it", lambda: vendor.registered)
        theirs = real.api.create(SLICES, vendor.slice)
        real.run_pod("old")
        real.launch()
        assert real.wait_until_it_says(f"another plugin serves {NVIDIA}").status_code == 503
        assert "any-name.sock" in real.wait_for_event("DriverNameInUse")
        real.wait_for_offer(["gpu-0", FLEX[2]])
        assert theirs["metadata"] in [item["metadata"] for item in real.api.slices(real.node.name)]
        assert list(real.node.kubelet_root.glob(f"plugins_registry/{NVIDIA}*")) == []

    real.agent.wait_ready()
    real.wait_for_offer([GPU[1], FLEX[2]])
    assert f"pod {real.namespace}/old, which got gpu-0" in real.wait_for_event("GPUWithheld")
    assert real.namespace not in real.wait_until_it_says("is withheld").text
    real.run_pod("new")
    assert (real.gpu_nodes("old"), real.gpu_nodes("new")) == (["nvidia0"], ["nvidia1"])
    real.delete_pod("old")
    real.wait_for_offer([*GPU[:2], FLEX[2]])


def test_the_agent_steps_back_while_a_later_rival_runs_and_ignores_a_dead_ones_socket(bare):
    bare.simulate("h100")
    (registry := bare.node.kubelet_root / "plugins_registry").mkdir()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(registry / f"{NVIDIA}-reg.sock"))
    bare.start()
    bare.wait_for_offer(GPU[:1])
    with VendorDriver(bare, minor=0):
        bare.wait_until_it_says("another plugin serves")
        assert until("it to deregister", lambda: not list(registry.glob(f"{NVIDIA}-*-reg.sock")))
    until("it to register again", lambda: list(registry.glob(f"{NVIDIA}-*-reg.sock")))


def test_gpus_from_a_device_plugin_are_withheld_until_their_pods_end(bare):
    host = bare.simulate("h100:2,flex170:2")
    held = {
        "a": from_device_plugin("nvidia.com/gpu", host.machine.cards[1].nvml["uuid"]),
        "b": from_device_plugin("gpu.intel.com/i915", "card1-0"),
        "c": from_device_plugin("nvidia.com/mig-1g.10gb", "MIG-of-who-knows-which"),
    }
    with PodResources(bare.node, **held) as kubelet:
        bare.start()
        bare.wait_for_offer([FLEX[3]])
        del kubelet.containers["c"]
        bare.wait_for_offer([GPU[0], FLEX[3]])
        assert "another plugin prepared" in bare.prepare(bare.allocate("early", GPU[1])).error
        kubelet.containers = {}
        bare.wait_for_offer(GPU[:2] + FLEX[2:4])
    offers = [line["devices"] for line in bare.agent.logs() if line["msg"] == "published"]
    assert offers[:2] == [[FLEX[3]], [GPU[0]]]


def test_prepare_asks_the_kubelet_again_while_a_device_plugin_is_on_the_node(bare):
    host = bare.simulate("h100")
    (bare.node.kubelet_root / "device-plugins").mkdir()
    (bare.node.kubelet_root / "device-plugins/nvidia-gpu.sock").touch()
    with PodResources(bare.node) as kubelet:
        bare.start("--rescan-interval=600")
        assert not bare.prepare(bare.allocate("first", bare.result(GPU[0], adminAccess=True))).error
        kubelet.containers = {
            "quick": from_device_plugin("nvidia.com/gpu", host.machine.cards[0].nvml["uuid"])
        }
        assert "another plugin prepared" in bare.prepare(bare.allocate("a", GPU[0])).error


def test_a_monitors_admin_claim_and_a_name_that_we_publish_too_withhold_nothing(bare):
    bare.simulate("h100,flex170")
    monitor = bare.allocate("monitor", bare.result("gpu-0", adminAccess=True))
    video = bare.allocate("video", bare.result(FLEX[1], INTEL))
    with PodResources(bare.node, a=from_claim(monitor, NVIDIA, "gpu-0"), b=from_claim(video, INTEL, FLEX[1])):
        bare.start()
        bare.wait_for_offer([GPU[0], FLEX[1]])
        assert (
            "another plugin prepared"
            in bare.prepare(bare.allocate("twin", bare.result(FLEX[1], INTEL)), INTEL).error
        )
        assert not bare.prepare(video, INTEL).error


def test_the_first_prepare_does_not_trust_what_a_starting_kubelet_said(bare):
    bare.simulate("h100")
    old = bare.allocate("old", "gpu-0")
    with PodResources(bare.node) as kubelet:
        bare.start("--rescan-interval=600")
        kubelet.containers = {"old": from_claim(old, NVIDIA, "gpu-0")}
        assert "another plugin prepared" in bare.prepare(bare.allocate("new", GPU[0])).error


def test_nothing_is_published_before_the_kubelet_has_said_who_holds_what(bare):
    bare.simulate("h100")
    (bare.node.kubelet_root / "pods").mkdir()
    bare.start()
    bare.wait_until_it_says("the kubelet does not answer")
    assert "not known which GPUs other pods hold" in bare.prepare(bare.allocate("a", GPU[0])).error
    assert bare.devices() == {}
    with PodResources(bare.node):
        bare.wait_for_offer(GPU[:1])


def test_a_restarted_kubelets_empty_list_does_not_free_a_held_gpu(bare):
    bare.simulate("flex170:2")
    with PodResources(bare.node, old=from_device_plugin("gpu.intel.com/i915", "card1-0")):
        bare.start()
        bare.wait_for_offer([FLEX[1]])
    with PodResources(bare.node) as restarted:
        until("it to be asked a few times", lambda: restarted.calls > 3)
        assert bare.devices().keys() == {FLEX[1]}
