"""GPURecoveryPlans, and the reset that a change of MIG mode needs."""

from e2e.sandbox.kubeapi import RECOVERY, pods
from e2e.sandbox.manifests import SLEEP_FOREVER, request
from e2e.sandbox.names import GPU, NVIDIA, SLOTS
from e2e.sandbox.uevents import send_uevent
from e2e.sandbox.waiting import until_equal
from e2e.suites.maintenance import images
from e2e.suites.maintenance.node_pods import add_gpu_node, start_controller
from e2e.suites.scenario import Scenario
from gpuyard.simulator.nvidia import persistence


def wait_for_event(env, plan, state, retries=0):
    def matches(status):
        return [(event["state"], event["retryCount"]) for event in status["events"]] == [(state, retries)]

    return env.wait_for_status(f"{RECOVERY}/{plan}", matches)["events"][0]


class TestReset(Scenario):
    def test_it_waits_for_approval(self, env, shared_kubelets):
        shared_kubelets[1].load_image(images.XPU_SMI)
        start_controller(env, disruption={"maxUnavailable": 2})
        self.nvidia = add_gpu_node(env, shared_kubelets[0], "h100:2")
        self.intel = add_gpu_node(env, shared_kubelets[1], "b60")
        with self.nvidia.host.change() as machine:
            persistence.start_daemon(machine)
        self.intel.set_card(0, faults=["stubborn"])
        self.intel.wait_for_phases("Ready")
        with self.intel.sandbox.space.network():
            send_uevent("change", SLOTS[0], "card1", WEDGED="bus-reset")
        spec = {"deviceId": "0xe211", "defaultResetType": "slot", "xpuSmi": {"image": images.XPU_SMI.name}}
        approval = {"selector": {"recoveryType": "slot"}, "persistent": True}
        env.put_resource(
            RECOVERY, "GPURecoveryPlan", "b60", spec | {"maxRetries": 0, "approvals": [approval]}
        )

        env.put_resource(
            RECOVERY, "GPURecoveryPlan", "h100", {"deviceId": "0x2330", "defaultResetType": "nvidia"}
        )
        self.nvidia.wait_for_devices(GPU[:2])
        self.nvidia.host.fault(SLOTS[0], "xid=119")
        self.nvidia.wait_for_devices(GPU[1:2])
        self.nvidia.run_pod("neighbour")
        event = wait_for_event(env, "h100", "waiting-approval")["id"]
        assert event == "evt-node-0-nvidia-18-00-0"
        assert event in env.kubectl_gpu("recovery", "list").stdout
        assert "more than one event" in env.kubectl_gpu("recovery", "approve", "evt-", code=1).stderr
        assert "would approve" in env.kubectl_gpu("recovery", "approve", event, "--dry-run").stdout
        assert self.nvidia.is_in_service()
        assert env.live_pods() == ["neighbour"]

    def test_a_pod_that_nothing_would_replace_blocks_it(self, env):
        env.kubectl_gpu("recovery", "approve", "EVT-node-0", "--comment=INC-7")
        blocker = "default/neighbour: no controller would replace it, and drain.force is off"
        env.wait_for_status(f"{RECOVERY}/h100", lambda status: blocker in str(status["events"]))
        assert blocker in env.kubectl_gpu("recovery", "list").stdout
        assert self.nvidia.is_in_service()
        assert env.live_pods() == ["neighbour"]

    def test_it_succeeds_on_a_drained_node(self, env):
        env.put_resource(RECOVERY, "GPURecoveryPlan", "h100", {"drain": {"force": True}})
        wait_for_event(env, "h100", "succeeded")
        self.nvidia.wait_for_devices(GPU[:2])
        assert self.nvidia.is_in_service()
        assert env.live_pods() == []
        assert [card.open_in for card in self.nvidia.host.machine.cards] == [[persistence.DAEMON]] * 2
        (used,) = env.api.get(f"{RECOVERY}/h100")["spec"]["approvals"]
        assert used["consumed"] is True
        assert used["comment"] == "INC-7"

    def test_it_is_judged_by_the_gpus_health(self, env):
        # Its Job exited with 0. With its retries spent, the standing approval no longer counts.
        self.event = wait_for_event(env, "b60", "failed", 1)
        assert "wedged" in self.event["stateMessage"]
        assert self.intel.is_in_service()

    def test_a_new_approval_tries_again(self, env):
        self.intel.set_card(0, faults=[])
        env.kubectl_gpu("recovery", "approve", self.event["id"])
        wait_for_event(env, "b60", "succeeded", 1)
        until_equal(
            lambda: env.controller.metric_by_label("gpu_recovery_outcomes_total", "result", plan="b60"),
            {"failed": 1, "succeeded": 1},
        )


def test_a_maintenance_changes_the_mig_mode_once_the_dcgm_exporter_has_left(env, shared_kubelets):
    start_controller(env)
    node = add_gpu_node(env, shared_kubelets[0], "a100,l4")
    with node.host.change() as machine:
        machine.cards[0].open_in = ["dcgm-exporter"]
        persistence.start_daemon(machine)
    node.wait_for_devices(GPU[:2])
    node.run_pod("neighbour", request(cel=f"device.attributes['{NVIDIA}'].productName.contains('L4')"))
    env.callback(node.set_labels, {"nvidia.com/mig.config": None})
    node.set_labels({"nvidia.com/mig.config": "all-3g.20gb"})
    node.wait_for_labels({"nvidia.com/mig.config.state": "failed"})

    # The exporter's DaemonSet selects no node here, so this pod stands in for its pod.
    container = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", SLEEP_FOREVER]}
    spec = {"nodeName": node.name, "serviceAccountName": "gpuyard-monitor", "containers": [container]}
    env.add_object(
        pods("gpuyard"), "exporter", {"app.kubernetes.io/name": "gpuyard-dcgm-exporter"}, spec=spec
    )
    env.controller.change_policy(
        resourceMonitoring=True, dcgmExporter={"image": "vendor.test/dcgm-exporter:1"}
    )
    try:
        node.wait_for_condition("GPUMaintenance", "Releasing", "waiting for gpuyard/exporter to end")
        node.wait_for_labels({"nvidia.com/mig.config.state": "pending"})
        node.set_card(0, open_in=[persistence.DAEMON])
    finally:
        env.api.delete(f"{pods('gpuyard')}/exporter")
    node.wait_for_labels({"nvidia.com/mig.config.state": "success"})
    assert node.wait_for_event("GPUMaintenanceEnded") == "mig-mode/node-0 is done"
    assert len(node.mig_instances()) == 2
    assert node.is_in_service()
    assert env.live_pods() == ["neighbour"]
