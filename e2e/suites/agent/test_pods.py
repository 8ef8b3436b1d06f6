import json
import signal

import pytest

from e2e.sandbox.kubeapi import SLICES, claims, pods
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.node_env import NodeEnv, request
from e2e.sandbox.waiting import until

# It exits, and so is restarted, when a test makes this file.
RESTARTABLE = "trap exit TERM; until rm /restart 2>/dev/null; do sleep 0.1; done"


def test_each_container_gets_only_the_request_that_it_names(real):
    real.simulate("h100:2,flex170")
    real.start()
    second = {"name": "second", "firstAvailable": [{"name": "any", "deviceClassName": NVIDIA}]}
    wanted = {"claims": [{"name": "gpu", "request": "second"}, {"name": "gpu", "request": "video"}]}
    real.run_pod("pod", request(name="first"), second, request(INTEL, "video"), resources=wanted)
    assert real.gpu_nodes("pod") == ["dri/card1", "nvidia1"]


def test_a_pod_starts_unaided_after_a_reboot(real):
    host = real.simulate("h100:2")
    real.start()
    real.run_pod("pod")
    real.agent.process.stop(signal.SIGKILL)
    real.node.reboot_with_kubelet_stopped()
    with host.change() as machine:
        machine.cards[0].minor, machine.cards[1].minor = 1, 0
        machine.boot_id = "00000000-0000-4000-8000-000000000002"
    real.launch()
    real.node.start_kubelet()
    real.wait_running("pod", restarts=1)
    assert real.gpu_nodes("pod") == ["nvidia1"]


def test_a_pod_that_waits_for_the_agent_starts_once_it_is_there(real):
    real.simulate("flex170")
    real.create_pod("pod", request(INTEL))
    until("the scheduler to give up", lambda: real.pod("pod")["status"].get("conditions"))
    real.start()
    real.wait_running("pod")
    assert real.gpu_nodes("pod") == ["dri/card1"]


def test_a_container_can_restart_after_the_cdi_folder_was_emptied(real):
    real.simulate("h100")
    real.start()
    real.run_pod("pod", script=RESTARTABLE)
    next(real.node.cdi_dir.glob("gpuyard*")).unlink()
    until("the spec to come back", real.specs)
    real.shell("pod", "(sleep 0.5; touch /restart) >/dev/null 2>&1 &")
    real.wait_running("pod", restarts=1)
    assert real.gpu_nodes("pod") == ["nvidia0"]


@pytest.mark.parametrize("cdi_files", ["kept", "lost"])
def test_running_pods_keep_their_gpus_when_the_checkpoint_is_truncated(real, cdi_files):
    real.simulate("h100:2")
    real.start()
    real.run_pod("first")
    real.run_pod("second")
    real.agent.process.stop(signal.SIGKILL)
    real.checkpoint.write_text(real.checkpoint.read_text()[:100])
    for spec in list(real.node.cdi_dir.glob("gpuyard*")) if cdi_files == "lost" else ():
        spec.unlink()
    real.start()
    assert "from the CDI files and the kubelet: 2" in real.wait_for_event("CheckpointRebuilt")
    assert real.held() == {real.claim(name)["metadata"]["uid"] for name in ("first", "second")}
    assert "is still held" in real.prepare(real.allocate("intruder", GPU[0])).error
    until("both specs", lambda: len(real.specs()) == 2)


def test_a_checkpoint_with_a_later_releases_field_is_used_as_it_is(real):
    real.simulate("h100")
    real.start()
    real.run_pod("pod")
    real.agent.process.stop()
    real.checkpoint.write_text(json.dumps(json.loads(real.checkpoint.read_text()) | {"later": True}))
    real.start()
    real.delete_pod("pod")
    assert json.loads(real.checkpoint.read_text()) == {"version": 1, "later": True, "claims": []}


def test_a_force_deleted_pods_gpu_is_not_given_on_while_its_container_runs(real):
    real.simulate("h100")
    real.start()
    real.run_pod("first")
    # With its shim stopped, the container cannot be killed, like one that is stuck in the driver.
    container = real.pod("first")["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
    pid = next(line.split()[1] for line in real.node.ctr("tasks", "ls").splitlines() if container in line)
    shim = real.node.space.run("cut", "-d", " ", "-f4", f"/proc/{pid}/stat").strip()
    real.node.space.run("busybox", "kill", "-STOP", shim)
    try:
        real.api.delete(f"{pods(real.namespace)}/first", gracePeriodSeconds="0")
        real.wait_for_offer([])
        assert "is still held" in real.prepare(real.allocate("intruder", GPU[0])).error
        real.api.delete(f"{claims(real.namespace)}/intruder")
        real.create_pod("second")
        real.wait_unschedulable("second")
    finally:
        real.node.space.run("busybox", "kill", "-CONT", shim)
    real.agent.logged("unprepared", claim=f"{real.namespace}/first")
    real.wait_running("second")
    assert real.gpu_nodes("second") == ["nvidia0"]


def test_after_a_kubelet_restart_the_agent_is_registered_and_its_slices_are_back(real):
    real.simulate("h100:2,flex170")
    real.start("--rescan-interval=600")
    real.run_pod("before")
    wiped = {item["metadata"]["uid"] for item in real.api.slices(real.node.name)}
    real.node.kubelet.stop()
    real.node.start_kubelet()
    until(
        "new slices",
        lambda: len({s["metadata"]["uid"] for s in real.api.slices(real.node.name)} - wiped) == 2,
    )
    until(
        "both handshakes",
        lambda: [line["msg"] for line in real.agent.logs()].count("registered with the kubelet") == 4,
    )
    real.run_pod("after")
    assert (real.gpu_nodes("before"), real.gpu_nodes("after")) == (["nvidia0"], ["nvidia1"])


def test_a_pod_can_be_deleted_with_no_driver_on_the_node(real):
    host = real.simulate("h100")
    real.start()
    real.run_pod("pod")
    with host.change() as machine:
        machine.driver_root = machine.cards[0].driver = None
    real.restart()
    real.delete_pod("pod")
    assert (real.held(), real.specs(), real.devices()) == (set(), [], {})


def test_a_rolling_update_disturbs_neither_pods_nor_slices(real):
    real.simulate("h100:3")
    old = real.start()
    real.run_pod("before")
    slices = real.api.slices(real.node.name)
    new = real.start()
    real.run_pod("during")
    assert old.process.stop() == 0
    new.logged("publishing for this node")
    real.run_pod("after")
    real.delete_pod("before")
    assert (real.api.slices(real.node.name), len(real.held())) == (slices, 2)


def test_an_intel_gpu_is_selected_by_memory_and_an_unknown_model_still_runs_a_pod(real):
    host = real.simulate("b60,flex170")
    with host.change() as machine:
        machine.cards[0].device_id = 0xE2FF
        machine.cards[0].sysfs = machine.cards[1].sysfs = {}
    real.start()
    capacity = "device.capacity['gpu.intel.com']"
    enough = f"has({capacity}.memory) && {capacity}.memory.compareTo(quantity('16Gi')) >= 0"
    real.run_pod("sized", request(INTEL, cel=enough))
    real.run_pod("any", request(INTEL))
    assert (real.gpu_nodes("sized"), real.gpu_nodes("any")) == (["dri/card2"], ["dri/card1"])


@pytest.mark.parametrize("device_class", [NVIDIA, "gpu.gpuyard.dev"])
def test_our_classes_pass_over_devices_that_lack_attributes(real, device_class):
    host = real.simulate("h100")
    with host.change() as machine:
        machine.cards[0].nvml = {}
    real.start()
    # On a node that the pod may use, and in a pool that the scheduler cannot skip for being full.
    pool = {"name": "bare", "resourceSliceCount": 1}
    spec = {"driver": NVIDIA, "allNodes": True, "pool": pool, "devices": [{"name": "no-attributes"}]}
    real.api.create(SLICES, {"metadata": {"name": "bare"}, "spec": spec})
    try:
        real.run_pod("pod", request(device_class, allocationMode="All"))
    finally:
        real.api.delete(f"{SLICES}/bare")
    assert real.gpu_nodes("pod") == ["nvidia0"]


def test_a_second_node_has_its_own_gpus_and_reaches_the_first(real, simulate):
    other = NodeEnv(real.cluster, real.cluster.add_kubelet_node(), real.namespace, simulate)
    real.simulate("h100")
    other.simulate("flex170")
    real.start()
    other.start()
    try:
        real.run_pod("first", script="httpd -p 8080 -h /etc; trap exit TERM; sleep infinity & wait")
        other.run_pod("second", request(INTEL))
        assert (list(real.devices()), list(other.devices())) == (GPU[:1], FLEX[:1])
        assert other.gpu_nodes("second") == ["dri/card1"]
        url = f"http://{real.pod('first')['status']['podIP']}:8080/hostname"
        assert other.shell("second", f"timeout 20 sh -c 'until wget -qO- {url}; do :; done'") == "first\n"
        other.delete_pod("second")
    finally:
        other.stop_agents()
        other.node.kubelet.stop()
        real.api.delete(f"/api/v1/nodes/{other.node.name}")


def test_without_taints_a_gpu_with_a_fatal_xid_is_withdrawn_until_healed_even_across_a_restart(real):
    real.simulate("h100:2")
    real.start()
    real.host.fault(SLOTS[0], "xid=79")
    real.wait_for_offer([GPU[1]])
    real.restart()
    real.run_pod("next")
    assert (real.gpu_nodes("next"), list(real.devices())) == (["nvidia1"], [GPU[1]])
    assert [sample.labels["kind"] for sample in real.metric("gpuyard_gpu_fault")] == ["Xid"]
    real.host.fault(SLOTS[0], "clear")
    real.wait_for_offer(GPU[:2])
