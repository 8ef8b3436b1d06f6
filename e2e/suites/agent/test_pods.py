"""Pods with claims on a real kubelet, through restarts, reboots and updates."""

import json
import signal

import pytest

from e2e.sandbox.kubeapi import SLICES, claims, pods
from e2e.sandbox.manifests import request
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario

# It exits, and so is restarted, when a test makes this file.
RESTARTABLE = "trap exit TERM; until rm /restart 2>/dev/null; do sleep 0.1; done"


def test_each_container_gets_only_the_request_that_it_names(real_node):
    real_node.simulate("h100:2,flex170")
    real_node.start_agent()
    second = {"name": "second", "firstAvailable": [{"name": "any", "deviceClassName": NVIDIA}]}
    wanted = {"claims": [{"name": "gpu", "request": "second"}, {"name": "gpu", "request": "video"}]}
    real_node.run_pod("pod", request(name="first"), second, request(INTEL, "video"), resources=wanted)
    assert real_node.gpu_device_nodes("pod") == ["dri/card1", "nvidia1"]


def test_a_pod_starts_unaided_after_a_reboot(real_node):
    host = real_node.simulate("h100:2")
    real_node.start_agent()
    real_node.run_pod("pod")
    real_node.agent.process.stop(signal.SIGKILL)
    real_node.sandbox.reboot_with_kubelet_stopped()
    with host.change() as machine:
        machine.cards[0].minor = 1
        machine.cards[1].minor = 0
        machine.boot_id = "00000000-0000-4000-8000-000000000002"
    real_node.launch_agent()
    real_node.sandbox.start_kubelet()
    real_node.wait_running("pod", restarts=1)
    assert real_node.gpu_device_nodes("pod") == ["nvidia1"]


def test_a_pod_that_waits_for_the_agent_starts_once_it_is_there(real_node):
    real_node.simulate("flex170")
    real_node.create_pod("pod", request(INTEL))
    until("the scheduler to give up", lambda: real_node.pod("pod")["status"].get("conditions"))
    real_node.start_agent()
    real_node.wait_running("pod")
    assert real_node.gpu_device_nodes("pod") == ["dri/card1"]


def test_a_container_can_restart_after_the_cdi_folder_was_emptied(real_node):
    real_node.simulate("h100")
    real_node.start_agent()
    real_node.run_pod("pod", script=RESTARTABLE)
    next(real_node.sandbox.cdi_dir.glob("gpuyard*")).unlink()
    until("the spec to come back", real_node.cdi_specs)
    real_node.shell("pod", "(sleep 0.5; touch /restart) >/dev/null 2>&1 &")
    real_node.wait_running("pod", restarts=1)
    assert real_node.gpu_device_nodes("pod") == ["nvidia0"]


@pytest.mark.parametrize("cdi_files", ["kept", "lost"])
def test_running_pods_keep_their_gpus_when_the_checkpoint_is_truncated(real_node, cdi_files):
    real_node.simulate("h100:2")
    real_node.start_agent()
    real_node.run_pod("first")
    real_node.run_pod("second")
    real_node.agent.process.stop(signal.SIGKILL)
    real_node.checkpoint.write_text(real_node.checkpoint.read_text()[:100])
    for spec in list(real_node.sandbox.cdi_dir.glob("gpuyard*")) if cdi_files == "lost" else ():
        spec.unlink()
    real_node.start_agent()
    assert "from the CDI files and the kubelet: 2" in real_node.wait_for_event("CheckpointRebuilt")
    assert real_node.prepared_claims() == {
        real_node.claim(name)["metadata"]["uid"] for name in ("first", "second")
    }
    assert "is still held" in real_node.prepare(real_node.allocate("intruder", GPU[0])).error
    until("both specs", lambda: len(real_node.cdi_specs()) == 2)


def test_a_checkpoint_with_a_later_releases_field_is_used_as_it_is(real_node):
    real_node.simulate("h100")
    real_node.start_agent()
    real_node.run_pod("pod")
    real_node.agent.process.stop()
    real_node.checkpoint.write_text(
        json.dumps(json.loads(real_node.checkpoint.read_text()) | {"later": True})
    )
    real_node.start_agent()
    real_node.delete_pod("pod")
    assert json.loads(real_node.checkpoint.read_text()) == {"version": 1, "later": True, "claims": []}


def test_a_force_deleted_pods_gpu_is_not_given_on_while_its_container_runs(real_node):
    real_node.simulate("h100")
    real_node.start_agent()
    real_node.run_pod("first")
    # With its shim stopped, the container cannot be killed, like one that is stuck in the driver.
    container = real_node.pod("first")["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
    pid = next(
        line.split()[1] for line in real_node.sandbox.ctr("tasks", "ls").splitlines() if container in line
    )
    shim = real_node.sandbox.space.run("cut", "-d", " ", "-f4", f"/proc/{pid}/stat").strip()
    real_node.sandbox.space.run("busybox", "kill", "-STOP", shim)
    try:
        real_node.api.delete(f"{pods(real_node.namespace)}/first", gracePeriodSeconds="0")
        real_node.wait_for_devices([])
        assert "is still held" in real_node.prepare(real_node.allocate("intruder", GPU[0])).error
        real_node.api.delete(f"{claims(real_node.namespace)}/intruder")
        real_node.create_pod("second")
        real_node.wait_unschedulable("second")
    finally:
        real_node.sandbox.space.run("busybox", "kill", "-CONT", shim)
    real_node.agent.logged("unprepared", claim=f"{real_node.namespace}/first")
    real_node.wait_running("second")
    assert real_node.gpu_device_nodes("second") == ["nvidia0"]


class TestKubeletRestart(Scenario):
    def test_the_slices_come_back(self, real_node):
        real_node.simulate("h100:2,flex170")
        real_node.start_agent("--rescan-interval=600")
        real_node.run_pod("before")
        wiped = {item["metadata"]["uid"] for item in real_node.api.slices(real_node.name)}
        real_node.sandbox.kubelet.stop()
        real_node.sandbox.start_kubelet()
        until(
            "new slices",
            lambda: len({s["metadata"]["uid"] for s in real_node.api.slices(real_node.name)} - wiped) == 2,
        )

    def test_the_agent_registers_again(self, real_node):
        until(
            "both handshakes",
            lambda: (
                [line["msg"] for line in real_node.agent.logs()].count("registered with the kubelet") == 4
            ),
        )
        real_node.run_pod("after")
        assert real_node.gpu_device_nodes("before") == ["nvidia0"]
        assert real_node.gpu_device_nodes("after") == ["nvidia1"]


def test_a_pod_can_be_deleted_with_no_driver_on_the_node(real_node):
    host = real_node.simulate("h100")
    real_node.start_agent()
    real_node.run_pod("pod")
    with host.change() as machine:
        machine.driver_root = machine.cards[0].driver = None
    real_node.restart_agent()
    real_node.delete_pod("pod")
    assert real_node.prepared_claims() == set()
    assert real_node.cdi_specs() == []
    assert real_node.devices() == {}


def test_a_rolling_update_disturbs_neither_pods_nor_slices(real_node):
    real_node.simulate("h100:3")
    old = real_node.start_agent()
    real_node.run_pod("before")
    slices = real_node.api.slices(real_node.name)
    new = real_node.start_agent()
    real_node.run_pod("during")
    assert old.process.stop() == 0
    new.logged("publishing for this node")
    real_node.run_pod("after")
    real_node.delete_pod("before")
    assert real_node.api.slices(real_node.name) == slices
    assert len(real_node.prepared_claims()) == 2


def test_a_memory_selector_passes_over_an_unknown_intel_model_that_still_runs_a_pod(real_node):
    host = real_node.simulate("b60,flex170")
    with host.change() as machine:
        machine.cards[0].device_id = 0xE2FF
        machine.cards[0].sysfs = machine.cards[1].sysfs = {}
    real_node.start_agent()
    capacity = "device.capacity['gpu.intel.com']"
    enough = f"has({capacity}.memory) && {capacity}.memory.compareTo(quantity('16Gi')) >= 0"
    real_node.run_pod("sized", request(INTEL, cel=enough))
    real_node.run_pod("any", request(INTEL))
    assert real_node.gpu_device_nodes("sized") == ["dri/card2"]
    assert real_node.gpu_device_nodes("any") == ["dri/card1"]


@pytest.mark.parametrize("device_class", [NVIDIA, "gpu.gpuyard.dev"])
def test_our_classes_pass_over_devices_that_lack_attributes(real_node, device_class):
    host = real_node.simulate("h100")
    with host.change() as machine:
        machine.cards[0].nvml = {}
    real_node.start_agent()
    # On a node that the pod may use, and in a pool that the scheduler cannot skip for being full.
    pool = {"name": "bare", "resourceSliceCount": 1}
    spec = {"driver": NVIDIA, "allNodes": True, "pool": pool, "devices": [{"name": "no-attributes"}]}
    real_node.api.create(SLICES, {"metadata": {"name": "bare"}, "spec": spec})
    try:
        real_node.run_pod("pod", request(device_class, allocationMode="All"))
    finally:
        real_node.api.delete(f"{SLICES}/bare")
    assert real_node.gpu_device_nodes("pod") == ["nvidia0"]


def test_a_pod_on_a_second_node_works_beside_the_first(real_node):
    other = NodeEnv(real_node.cluster, real_node.cluster.add_kubelet_node(), real_node.namespace)
    real_node.simulate("h100")
    other.simulate("flex170")
    real_node.start_agent()
    other.start_agent()
    try:
        real_node.run_pod("first", script="httpd -p 8080 -h /etc; trap exit TERM; sleep infinity & wait")
        other.run_pod("second", request(INTEL))
        assert list(real_node.devices()) == GPU[:1]
        assert list(other.devices()) == FLEX[:1]
        assert other.gpu_device_nodes("second") == ["dri/card1"]
        url = f"http://{real_node.pod('first')['status']['podIP']}:8080/hostname"
        assert other.shell("second", f"timeout 20 sh -c 'until wget -qO- {url}; do :; done'") == "first\n"
        other.delete_pod("second")
    finally:
        other.stop_agents()
        other.sandbox.kubelet.stop()
        real_node.api.delete(f"/api/v1/nodes/{other.name}")


def test_without_taints_a_gpu_with_a_fatal_xid_is_withdrawn_until_healed_even_across_a_restart(real_node):
    real_node.simulate("h100:2")
    real_node.start_agent()
    real_node.host.fault(SLOTS[0], "xid=79")
    real_node.wait_for_devices([GPU[1]])
    real_node.restart_agent()
    real_node.run_pod("next")
    assert real_node.gpu_device_nodes("next") == ["nvidia1"]
    assert list(real_node.devices()) == [GPU[1]]
    assert [sample.labels["kind"] for sample in real_node.metric_samples("gpuyard_gpu_fault")] == ["Xid"]
    real_node.host.fault(SLOTS[0], "clear")
    real_node.wait_for_devices(GPU[:2])
