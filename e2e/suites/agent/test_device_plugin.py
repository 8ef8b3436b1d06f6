import os
import signal
import socket
from contextlib import suppress

import grpc
import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.kubeapi import SLICES
from e2e.sandbox.names import FLEX, GPU, I915, NVIDIA, NVIDIA_GPU, SLOTS, XE
from e2e.sandbox.node_env import SLEEP_FOREVER, NodeEnv
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from e2e.suites.agent.node_stand_ins import DeviceManager, PodResources, VendorDriver
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet import deviceplugin_pb2 as messages
from gpuyard.api.kubelet.deviceplugin_pb2_grpc import DevicePluginStub
from gpuyard.controller.clusterpolicy.components.agent_pod import pod_spec
from gpuyard.controller.clusterpolicy.components.driver_injection import Additions
from gpuyard.controller.config import Installation

UNTIL_SIGNALLED = "trap 'exit 0' TERM USR1; sleep infinity & wait"


def uuids(rig):
    return [card.nvml["uuid"] for card in rig.host.machine.cards if card.nvml]


def end_container(rig, pod, container):
    with suppress(GpuyardError):  # The command may die with its container.
        rig.cluster.kubectl("exec", "-n", rig.namespace, pod, "-c", container, "--", "kill", "-USR1", "1")


def allocate(rig, resource, *ids):
    path = rig.agent.logged("serving a device plugin", resource=resource)["socket"]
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
        rig = NodeEnv(cluster, cluster.add_kubelet_node(), "default", simulate)
        rig.simulate("l4,h100:2,flex170,b60")
        rig.start("--mode=dp", "--monitoring-resources")
        monitors = {f"gpu.intel.com/{name}monitoring": 1 for name in ("", "i915_", "xe_")}
        monitors["gpuyard.dev/nvidia-monitoring"] = 1
        rig.wait_for_allocatable({NVIDIA_GPU: 3, I915: 1, XE: 1} | monitors)
        rig.run_plain_pod("pair", {NVIDIA_GPU: 2, XE: 1})
        rig.run_plain_pod("monitor", {"gpu.intel.com/monitoring": 1})
        rig.run_plain_pod("video", {I915: 1})
        assert rig.gpu_nodes("pair") == ["dri/card2", "nvidia1", "nvidia2"]
        assert all(uuid in rig.shell("pair", "nvidia-smi -L") for uuid in uuids(rig)[1:])
        assert (rig.gpu_nodes("monitor"), rig.gpu_nodes("video")) == (
            ["dri/card1", "dri/card2"],
            ["dri/card1"],
        )

        rig.set_mode("dra")
        rig.wait_until_it_says("the cluster does not serve /apis/resource.k8s.io/v1; use the mode dp")
        rig.stop_agents()


def test_a_node_goes_from_dp_to_dra_and_back_under_running_pods(real):
    real.simulate("h100:4")
    real.start("--mode=dp")
    real.wait_for_allocatable({NVIDIA_GPU: 4})
    real.run_plain_pod("plain", {NVIDIA_GPU: 1}, script=UNTIL_SIGNALLED)
    assert (real.gpu_nodes("plain"), real.devices()) == (["nvidia0"], {})

    real.set_mode("DRA")
    until("slices", real.devices)
    assert (sorted(real.devices()), real.allocatable()) == (GPU[1:4], {})
    real.run_pod("claimed")
    # Five minutes after a plugin has gone, the kubelet restarts none of its containers.
    assert len(list(real.node.device_plugin_dir.glob("gpuyard*"))) == 1
    end_container(real, "plain", "main")
    real.wait_running("plain", restarts=1)
    assert (real.gpu_nodes("plain"), real.gpu_nodes("claimed")) == (["nvidia0"], ["nvidia1"])

    real.set_mode(None)
    assert (until("the resource", real.allocatable), real.devices()) == ({NVIDIA_GPU: 3}, {})
    real.run_plain_pod("last", {NVIDIA_GPU: 2})
    assert real.gpu_nodes("last") == ["nvidia2", "nvidia3"]
    real.delete_pod("claimed")
    real.wait_for_allocatable({NVIDIA_GPU: 4})


def test_the_agents_pod_sees_both_of_the_kubelets_folders_when_its_root_is_elsewhere(real):
    root = real.node.kubelet_root
    installation = Installation("gpuyard", "image", kubelet_root=str(root))
    agent = pod_spec(PolicySpec.model_validate({"resourceRegistration": "dp"}), installation, Additions())
    names = ("kubelet", "device-plugins")
    mounts = [mount for mount in agent["containers"][0]["volumeMounts"] if mount["name"] in names]
    volumes = [volume for volume in agent["volumes"] if volume["name"] in names]
    real._create_pod("agent", SLEEP_FOREVER, {"volumeMounts": mounts}, volumes=volumes)
    real.wait_running("agent")
    sockets = [f"{root}/pod-resources/kubelet.sock", "/var/lib/kubelet/device-plugins/kubelet.sock"]
    assert real.shell("agent", f"find {' '.join(sockets)} -type s").split() == sockets
    assert not (root / "device-plugins").exists()


def test_a_gpu_that_only_an_init_container_has_is_withheld_until_that_ends(real):
    real.simulate("h100:2")
    real.start("--mode=dp")
    real.wait_for_allocatable({NVIDIA_GPU: 2})
    resources = {"limits": {NVIDIA_GPU: 1}}
    init = {"name": "init", "image": "busybox:1.37", "resources": resources}
    real.create_plain_pod("slow", {}, initContainers=[init | {"command": ["sh", "-c", UNTIL_SIGNALLED]}])
    until("it to run", lambda: "'running'" in str(real.pod("slow")["status"].get("initContainerStatuses")))
    real.set_mode("dra")
    assert sorted(until("slices", real.devices)) == GPU[1:2]
    assert f"pod {real.namespace}/slow" in real.wait_for_event("GPUWithheld")
    end_container(real, "slow", "init")
    real.wait_for_offer(GPU[:2])


def test_a_pod_whose_prepare_failed_can_end_after_the_node_has_become_an_observer(real):
    real.simulate("h100")
    real.start()
    config = [{"opaque": {"driver": NVIDIA, "parameters": {"kind": "Nonsense"}}}]
    real.create_pod("bad", config=config)
    real.agent.logged("cannot prepare")
    real.set_mode("none")
    real.wait_for_offer([])
    real.delete_pod("bad")
    until("it to step aside", lambda: not list(real.node.kubelet_root.glob("plugins_registry/*")))


def test_the_plugin_is_back_after_a_kubelet_restart_an_update_and_a_crash(real):
    real.simulate("h100:4")
    old = real.start("--mode=dp")
    real.wait_for_allocatable({NVIDIA_GPU: 4})
    real.run_plain_pod("first", {NVIDIA_GPU: 1}, script=UNTIL_SIGNALLED)

    real.node.kubelet.stop()
    real.host.fault(SLOTS[3], "lost")
    real.node.start_kubelet()
    real.wait_for_allocatable({NVIDIA_GPU: 3})

    real.start("--mode=dp")
    assert not [line for line in real.agent.logs() if "device plugin" in line["msg"]]
    old.process.stop()
    real.host.fault(SLOTS[2], "lost")
    real.wait_for_allocatable({NVIDIA_GPU: 2})

    real.restart("--mode=dp")
    real.host.fault(SLOTS[2], "clear")
    real.wait_for_allocatable({NVIDIA_GPU: 3})
    real.run_plain_pod("second", {NVIDIA_GPU: 2})
    assert (real.gpu_nodes("first"), real.gpu_nodes("second")) == (["nvidia0"], ["nvidia1", "nvidia2"])
    assert real.pod("first")["status"]["containerStatuses"][0]["restartCount"] == 0

    real.agent.process.stop(signal.SIGTERM)
    end_container(real, "first", "main")
    real.wait_running("first", restarts=1)
    assert real.gpu_nodes("first") == ["nvidia0"]

    for name in ("first", "second"):
        real.delete_pod(name)
    for grant in (real.state_dir / "grants").iterdir():
        os.utime(grant, (0, 0))
    real.start("--mode=dp")
    real.wait_for_allocatable({NVIDIA_GPU: 3})
    real.agent.process.stop(signal.SIGTERM)
    assert [*real.node.device_plugin_dir.glob("gpuyard*"), *real.node.cdi_dir.iterdir()] == []


def test_the_kubelet_is_told_the_vendors_ids_numa_nodes_and_health(bare):
    bare.simulate("h100:2,l4,flex170,max1550")
    with DeviceManager(bare.node) as kubelet:
        bare.start("--mode=dp", "--deny-ids=NVIDIA:0x27B8", "--allow-ids=intel:0x56c0")
        first, second, _ = uuids(bare)
        kubelet.wait_for({NVIDIA_GPU: [first, second], I915: ["card1-0"]})
        numa_nodes = [
            [node.ID for node in kubelet.lists[name][0].topology.nodes] for name in (NVIDIA_GPU, I915)
        ]
        assert numa_nodes == [[card.numa_node] for card in bare.host.machine.cards[::3]][:2]
        bare.host.fault(SLOTS[0], "lost")
        kubelet.wait_for({NVIDIA_GPU: [second], I915: ["card1-0"]})
        assert [device.health for device in kubelet.lists[NVIDIA_GPU]] == ["Unhealthy", "Healthy"]
        for refused in (*uuids(bare)[::2], "../other"):
            with pytest.raises(grpc.RpcError, match="is not on offer on this node"):
                allocate(bare, NVIDIA_GPU, refused)
        assert 'gpuyard_agent_gpus{state="Excluded",vendor="intel"} 1.0' in bare.agent.get("/metrics").text
        bare.set_mode("dra")
        bare.wait_for_offer([GPU[1], FLEX[3]])


@pytest.mark.parametrize(("mode", "nodes", "mounts"), [("single", 2, 0), ("all", 0, 1), ("none", 0, 0)])
def test_by_path_mode_decides_what_a_container_gets_of_that_folder(bare, mode, nodes, mounts):
    bare.simulate("flex170:2")
    with DeviceManager(bare.node):
        bare.start("--mode=dp", f"--by-path=intel:{mode}")
        assert allocate(bare, I915, "card1-0") == ["gpuyard.gpu.intel.com/plugin=card1-0"]
        edits = bare.specs()[0]["devices"][0]["containerEdits"]
    paths = [node["path"] for node in edits["deviceNodes"]]
    assert (len(paths), sum(f"by-path/pci-{SLOTS[0]}" in path for path in paths)) == (2 + nodes, nodes)
    assert [mount["containerPath"] for mount in edits.get("mounts", [])] == ["/dev/dri/by-path"] * mounts


def test_a_claim_from_before_the_change_and_the_plugin_never_get_the_same_gpu(bare):
    bare.simulate("h100:2")
    with DeviceManager(bare.node) as kubelet, PodResources(bare.node):
        bare.start("--mode=dp")
        kubelet.wait_for({NVIDIA_GPU: uuids(bare)})
        late = [bare.allocate(f"late-{n}", GPU[n]) for n in range(2)]
        assert not bare.prepare(late[0]).error
        with pytest.raises(grpc.RpcError):
            allocate(bare, NVIDIA_GPU, uuids(bare)[0])
        allocate(bare, NVIDIA_GPU, uuids(bare)[1])
        assert "has just gone to a pod through the device plugin" in bare.prepare(late[1]).error
        kubelet.wait_for({NVIDIA_GPU: uuids(bare)[1:]})


def test_nothing_is_offered_while_a_vendors_plugin_offers_it_in_either_way(bare):
    bare.simulate("h100")
    status = f"/api/v1/nodes/{bare.node.name}/status"
    bare.api.patch(status, {"status": {"allocatable": {f"{NVIDIA_GPU}.shared": "4"}}})
    with DeviceManager(bare.node) as kubelet, socket.socket(socket.AF_UNIX) as their_plugin:
        their_plugin.bind(str(bare.node.kubelet_root / "device-plugins/nvidia-gpu.shared.sock"))
        their_plugin.listen()
        bare.start()
        bare.wait_until_it_says(f"a device plugin still offers {NVIDIA_GPU}")
        assert bare.devices() == {}
        with VendorDriver(bare, minor=0) as vendor:
            bare.wait_until_it_says("another plugin serves")
            bare.api.create(SLICES, vendor.slice)
            bare.set_mode("dp")
            bare.api.patch(status, {"status": {"allocatable": {f"{NVIDIA_GPU}.shared": "0"}}})
            bare.wait_until_it_says("gpu.nvidia.com still has slices")
        bare.wait_until_it_says("another device plugin is on")
        assert (bare.devices(), kubelet.lists) == ({}, {})
        their_plugin.close()
        kubelet.wait_for({NVIDIA_GPU: uuids(bare)})


def test_an_observer_touches_nothing_and_a_vendor_that_is_left_out_is_not_scanned(bare):
    bare.simulate("h100,flex170")
    with VendorDriver(bare, minor=0) as vendor:
        theirs = bare.api.create(SLICES, vendor.slice)
    bare.start("--mode=none", "--vendors=nvidia")
    assert bare.agent.get("/readyz").text == "ok\nnvidia: 1 on the bus, 1 usable\n"
    bare.set_mode("sideways")
    assert "is not dra, dp or none" in bare.wait_for_event("UnknownMode")
    assert [item["metadata"] for item in bare.api.slices(bare.node.name)] == [theirs["metadata"]]
    assert [*bare.node.kubelet_root.rglob("*.sock"), *bare.node.cdi_dir.iterdir()] == []

    bare.set_mode("dra")
    bare.wait_for_offer(GPU[:1])
    claim = bare.allocate("a", GPU[0])
    assert not bare.prepare(claim).error
    bare.set_mode("none")
    bare.wait_for_offer([])
    bare.restart("--vendors=nvidia")
    assert [d["name"] for spec in bare.specs() for d in spec["devices"]] == [f"{claim['uid']}_{GPU[0]}"]
    bare.unprepare(claim)
    until("it to step aside", lambda: not list(bare.node.kubelet_root.rglob("*.sock")))
