"""The agent in `dp` mode, and while a node changes its mode."""

import os
import signal
import socket
from contextlib import suppress

import grpc
import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.kubeapi import SLICES
from e2e.sandbox.manifests import SLEEP_FOREVER
from e2e.sandbox.names import FLEX, GPU, I915, NVIDIA, NVIDIA_GPU, SLOTS, XE
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from e2e.suites.agent.node_stand_ins import DeviceManager, PodResources, VendorDriver
from e2e.suites.scenario import Scenario
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet import deviceplugin_pb2 as messages
from gpuyard.api.kubelet.deviceplugin_pb2_grpc import DevicePluginStub
from gpuyard.controller.clusterpolicy.components.agent_pod import pod_spec
from gpuyard.controller.clusterpolicy.components.driver_injection import Additions
from gpuyard.controller.config import Installation

UNTIL_SIGNALLED = "trap 'exit 0' TERM USR1; sleep infinity & wait"


def uuids(node):
    return [card.nvml["uuid"] for card in node.host.machine.cards if card.nvml]


def end_container(node, pod, container):
    with suppress(GpuyardError):  # The command may die with its container.
        node.cluster.kubectl("exec", "-n", node.namespace, pod, "-c", container, "--", "kill", "-USR1", "1")


def allocate(node, resource, *ids):
    path = node.agent.logged("serving a device plugin", resource=resource)["socket"]
    with grpc.insecure_channel(f"unix://{path}") as channel:
        request = messages.AllocateRequest(container_requests=[{"devices_ids": ids}])
        return [
            d.name for d in DevicePluginStub(channel).Allocate(request).container_responses[0].cdi_devices
        ]


def test_pods_get_both_vendors_gpus_on_a_cluster_with_no_dra(simulate):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with Cluster(dra=False) as cluster:
        assert not cluster.api.exists(SLICES)
        node = NodeEnv(cluster, cluster.add_kubelet_node(), "default", simulate)
        node.simulate("l4,h100:2,flex170,b60")
        node.start_agent("--mode=dp", "--monitoring-resources")
        monitors = {f"gpu.intel.com/{name}monitoring": 1 for name in ("", "i915_", "xe_")}
        monitors["gpuyard.dev/nvidia-monitoring"] = 1
        node.wait_for_allocatable({NVIDIA_GPU: 3, I915: 1, XE: 1} | monitors)
        node.run_pod_with_limits("pair", {NVIDIA_GPU: 2, XE: 1})
        node.run_pod_with_limits("monitor", {"gpu.intel.com/monitoring": 1})
        node.run_pod_with_limits("video", {I915: 1})
        assert node.gpu_device_nodes("pair") == ["dri/card2", "nvidia1", "nvidia2"]
        assert all(uuid in node.shell("pair", "nvidia-smi -L") for uuid in uuids(node)[1:])
        assert node.gpu_device_nodes("monitor") == ["dri/card1", "dri/card2"]
        assert node.gpu_device_nodes("video") == ["dri/card1"]

        node.set_mode("dra")
        node.wait_for_response("the cluster does not serve /apis/resource.k8s.io/v1; use the mode dp")
        node.stop_agents()


class TestChangingModeUnderRunningPods(Scenario):
    def test_in_dp_mode_a_pod_gets_a_gpu_with_no_slice(self, real_node):
        real_node.simulate("h100:4")
        real_node.start_agent("--mode=dp")
        real_node.wait_for_allocatable({NVIDIA_GPU: 4})
        real_node.run_pod_with_limits("plain", {NVIDIA_GPU: 1}, script=UNTIL_SIGNALLED)
        assert real_node.gpu_device_nodes("plain") == ["nvidia0"]
        assert real_node.devices() == {}

    def test_dra_mode_withholds_the_gpu_that_the_device_plugin_gave_out(self, real_node):
        real_node.set_mode("DRA")
        until("slices", real_node.devices)
        assert sorted(real_node.devices()) == GPU[1:4]
        assert real_node.allocatable() == {}
        real_node.run_pod("claimed")

    def test_the_old_pod_can_still_restart(self, real_node):
        # Five minutes after a plugin has gone, the kubelet restarts none of its containers.
        assert len(list(real_node.sandbox.device_plugin_dir.glob("gpuyard*"))) == 1
        end_container(real_node, "plain", "main")
        real_node.wait_running("plain", restarts=1)
        assert real_node.gpu_device_nodes("plain") == ["nvidia0"]
        assert real_node.gpu_device_nodes("claimed") == ["nvidia1"]

    def test_dp_mode_withholds_the_gpu_of_a_claim_until_it_ends(self, real_node):
        real_node.set_mode(None)
        assert until("the resource", real_node.allocatable) == {NVIDIA_GPU: 3}
        assert real_node.devices() == {}
        real_node.run_pod_with_limits("last", {NVIDIA_GPU: 2})
        assert real_node.gpu_device_nodes("last") == ["nvidia2", "nvidia3"]
        real_node.delete_pod("claimed")
        real_node.wait_for_allocatable({NVIDIA_GPU: 4})


def test_the_agents_pod_sees_both_of_the_kubelets_folders_when_its_root_is_elsewhere(real_node):
    root = real_node.sandbox.kubelet_root
    installation = Installation("gpuyard", "image", kubelet_root=str(root))
    agent = pod_spec(PolicySpec.model_validate({"resourceRegistration": "dp"}), installation, Additions())
    names = ("kubelet", "device-plugins")
    mounts = [mount for mount in agent["containers"][0]["volumeMounts"] if mount["name"] in names]
    volumes = [volume for volume in agent["volumes"] if volume["name"] in names]
    real_node.create_custom_pod("agent", SLEEP_FOREVER, {"volumeMounts": mounts}, volumes=volumes)
    real_node.wait_running("agent")
    sockets = [f"{root}/pod-resources/kubelet.sock", "/var/lib/kubelet/device-plugins/kubelet.sock"]
    assert real_node.shell("agent", f"find {' '.join(sockets)} -type s").split() == sockets
    assert not (root / "device-plugins").exists()


def test_a_gpu_that_only_an_init_container_has_is_withheld_until_that_ends(real_node):
    real_node.simulate("h100:2")
    real_node.start_agent("--mode=dp")
    real_node.wait_for_allocatable({NVIDIA_GPU: 2})
    resources = {"limits": {NVIDIA_GPU: 1}}
    init = {"name": "init", "image": "busybox:1.37", "resources": resources}
    real_node.create_pod_with_limits(
        "slow", {}, initContainers=[init | {"command": ["sh", "-c", UNTIL_SIGNALLED]}]
    )
    until(
        "it to run", lambda: "'running'" in str(real_node.pod("slow")["status"].get("initContainerStatuses"))
    )
    real_node.set_mode("dra")
    assert sorted(until("slices", real_node.devices)) == GPU[1:2]
    assert f"pod {real_node.namespace}/slow" in real_node.wait_for_event("GPUWithheld")
    end_container(real_node, "slow", "init")
    real_node.wait_for_devices(GPU[:2])


def test_a_pod_whose_prepare_failed_can_end_after_the_node_has_become_an_observer(real_node):
    real_node.simulate("h100")
    real_node.start_agent()
    config = [{"opaque": {"driver": NVIDIA, "parameters": {"kind": "Nonsense"}}}]
    real_node.create_pod("bad", config=config)
    real_node.agent.logged("cannot prepare")
    real_node.set_mode("none")
    real_node.wait_for_devices([])
    real_node.delete_pod("bad")
    until(
        "the agent to deregister", lambda: not list(real_node.sandbox.kubelet_root.glob("plugins_registry/*"))
    )


class TestDevicePluginRestarts(Scenario):
    def test_it_registers_again_after_a_kubelet_restart(self, real_node):
        real_node.simulate("h100:4")
        self.old = real_node.start_agent("--mode=dp")
        real_node.wait_for_allocatable({NVIDIA_GPU: 4})
        real_node.run_pod_with_limits("first", {NVIDIA_GPU: 1}, script=UNTIL_SIGNALLED)

        real_node.sandbox.kubelet.stop()
        real_node.host.fault(SLOTS[3], "lost")
        real_node.sandbox.start_kubelet()
        real_node.wait_for_allocatable({NVIDIA_GPU: 3})

    def test_a_new_agent_takes_over_once_the_old_one_stops(self, real_node):
        real_node.start_agent("--mode=dp")
        assert not [line for line in real_node.agent.logs() if "device plugin" in line["msg"]]
        self.old.process.stop()
        real_node.host.fault(SLOTS[2], "lost")
        real_node.wait_for_allocatable({NVIDIA_GPU: 2})

    def test_a_crash_disturbs_no_pod(self, real_node):
        real_node.restart_agent("--mode=dp")
        real_node.host.fault(SLOTS[2], "clear")
        real_node.wait_for_allocatable({NVIDIA_GPU: 3})
        real_node.run_pod_with_limits("second", {NVIDIA_GPU: 2})
        assert real_node.gpu_device_nodes("first") == ["nvidia0"]
        assert real_node.gpu_device_nodes("second") == ["nvidia1", "nvidia2"]
        assert real_node.pod("first")["status"]["containerStatuses"][0]["restartCount"] == 0

    def test_a_container_can_restart_with_no_agent(self, real_node):
        real_node.agent.process.stop(signal.SIGTERM)
        end_container(real_node, "first", "main")
        real_node.wait_running("first", restarts=1)
        assert real_node.gpu_device_nodes("first") == ["nvidia0"]

    def test_an_agent_with_no_pods_leaves_nothing_behind(self, real_node):
        for name in ("first", "second"):
            real_node.delete_pod(name)
        for grant in (real_node.state_dir / "grants").iterdir():
            os.utime(grant, (0, 0))
        real_node.start_agent("--mode=dp")
        real_node.wait_for_allocatable({NVIDIA_GPU: 3})
        real_node.agent.process.stop(signal.SIGTERM)
        assert [
            *real_node.sandbox.device_plugin_dir.glob("gpuyard*"),
            *real_node.sandbox.cdi_dir.iterdir(),
        ] == []


def test_the_kubelet_is_told_of_each_allowed_device(bare_node):
    bare_node.simulate("h100:2,l4,flex170,max1550")
    with DeviceManager(bare_node.sandbox) as kubelet:
        bare_node.start_agent("--mode=dp", "--deny-ids=NVIDIA:0x27B8", "--allow-ids=intel:0x56c0")
        first, second, _ = uuids(bare_node)
        kubelet.wait_for({NVIDIA_GPU: [first, second], I915: ["card1-0"]})
        numa_nodes = [
            [node.ID for node in kubelet.lists[name][0].topology.nodes] for name in (NVIDIA_GPU, I915)
        ]
        assert numa_nodes == [[card.numa_node] for card in bare_node.host.machine.cards[::3]][:2]
        bare_node.host.fault(SLOTS[0], "lost")
        kubelet.wait_for({NVIDIA_GPU: [second], I915: ["card1-0"]})
        assert [device.health for device in kubelet.lists[NVIDIA_GPU]] == ["Unhealthy", "Healthy"]
        for refused in (*uuids(bare_node)[::2], "../other"):
            with pytest.raises(grpc.RpcError, match="is not allocatable on this node"):
                allocate(bare_node, NVIDIA_GPU, refused)
        assert (
            'gpuyard_agent_gpus{state="Excluded",vendor="intel"} 1.0' in bare_node.agent.get("/metrics").text
        )
        bare_node.set_mode("dra")
        bare_node.wait_for_devices([GPU[1], FLEX[3]])


@pytest.mark.parametrize(("mode", "nodes", "mounts"), [("single", 2, 0), ("all", 0, 1), ("none", 0, 0)])
def test_by_path_mode_decides_what_a_container_gets_of_that_folder(bare_node, mode, nodes, mounts):
    bare_node.simulate("flex170:2")
    with DeviceManager(bare_node.sandbox):
        bare_node.start_agent("--mode=dp", f"--by-path=intel:{mode}")
        assert allocate(bare_node, I915, "card1-0") == ["gpuyard.gpu.intel.com/plugin=card1-0"]
        edits = bare_node.cdi_specs()[0]["devices"][0]["containerEdits"]
    paths = [node["path"] for node in edits["deviceNodes"]]
    assert len(paths) == 2 + nodes
    assert sum(f"by-path/pci-{SLOTS[0]}" in path for path in paths) == nodes
    assert [mount["containerPath"] for mount in edits.get("mounts", [])] == ["/dev/dri/by-path"] * mounts


def test_the_plugin_never_shares_a_gpu_with_a_claim_from_before_the_mode_changed(bare_node):
    bare_node.simulate("h100:2")
    with DeviceManager(bare_node.sandbox) as kubelet, PodResources(bare_node.sandbox):
        bare_node.start_agent("--mode=dp")
        kubelet.wait_for({NVIDIA_GPU: uuids(bare_node)})
        late = [bare_node.allocate(f"late-{n}", GPU[n]) for n in range(2)]
        assert not bare_node.prepare(late[0]).error
        with pytest.raises(grpc.RpcError):
            allocate(bare_node, NVIDIA_GPU, uuids(bare_node)[0])
        allocate(bare_node, NVIDIA_GPU, uuids(bare_node)[1])
        assert "was just allocated by the device plugin" in bare_node.prepare(late[1]).error
        kubelet.wait_for({NVIDIA_GPU: uuids(bare_node)[1:]})


def test_nothing_is_advertised_while_a_vendors_plugin_advertises_it_in_either_mode(bare_node):
    bare_node.simulate("h100")
    status = f"/api/v1/nodes/{bare_node.name}/status"
    bare_node.api.patch(status, {"status": {"allocatable": {f"{NVIDIA_GPU}.shared": "4"}}})
    with DeviceManager(bare_node.sandbox) as kubelet, socket.socket(socket.AF_UNIX) as their_plugin:
        their_plugin.bind(str(bare_node.sandbox.kubelet_root / "device-plugins/nvidia-gpu.shared.sock"))
        their_plugin.listen()
        bare_node.start_agent()
        bare_node.wait_for_response(f"a device plugin still advertises {NVIDIA_GPU}")
        assert bare_node.devices() == {}
        with VendorDriver(bare_node, minor=0) as vendor:
            bare_node.wait_for_response("another plugin serves")
            bare_node.api.create(SLICES, vendor.slice)
            bare_node.set_mode("dp")
            bare_node.api.patch(status, {"status": {"allocatable": {f"{NVIDIA_GPU}.shared": "0"}}})
            bare_node.wait_for_response("gpu.nvidia.com still has slices")
        bare_node.wait_for_response("another device plugin is on")
        assert bare_node.devices() == {}
        assert kubelet.lists == {}
        their_plugin.close()
        kubelet.wait_for({NVIDIA_GPU: uuids(bare_node)})


class TestObserver(Scenario):
    def test_a_vendor_that_is_left_out_is_not_scanned(self, bare_node):
        bare_node.simulate("h100,flex170")
        with VendorDriver(bare_node, minor=0) as vendor:
            self.theirs = bare_node.api.create(SLICES, vendor.slice)
        bare_node.start_agent("--mode=none", "--vendors=nvidia")
        assert bare_node.agent.get("/readyz").text == "ok\nnvidia: 1 on the bus, 1 usable\n"

    def test_an_unknown_mode_is_reported(self, bare_node):
        bare_node.set_mode("sideways")
        assert "is not dra, dp or none" in bare_node.wait_for_event("UnknownMode")

    def test_an_observer_touches_nothing(self, bare_node):
        assert [item["metadata"] for item in bare_node.api.slices(bare_node.name)] == [
            self.theirs["metadata"]
        ]
        assert [*bare_node.sandbox.kubelet_root.rglob("*.sock"), *bare_node.sandbox.cdi_dir.iterdir()] == []

    def test_a_node_that_becomes_an_observer_serves_its_claims_until_they_end(self, bare_node):
        bare_node.set_mode("dra")
        bare_node.wait_for_devices(GPU[:1])
        claim = bare_node.allocate("a", GPU[0])
        assert not bare_node.prepare(claim).error
        bare_node.set_mode("none")
        bare_node.wait_for_devices([])
        bare_node.restart_agent("--vendors=nvidia")
        assert [d["name"] for spec in bare_node.cdi_specs() for d in spec["devices"]] == [
            f"{claim['uid']}_{GPU[0]}"
        ]
        bare_node.unprepare(claim)
        until("the agent to deregister", lambda: not list(bare_node.sandbox.kubelet_root.rglob("*.sock")))
