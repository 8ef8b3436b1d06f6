"""GPURecoveryPlans, and the reset that a change of MIG mode needs."""

from e2e.sandbox.kubeapi import RECOVERY, pods
from e2e.sandbox.names import GPU, NVIDIA, SLOTS
from e2e.sandbox.node_env import SLEEP_FOREVER, request
from e2e.sandbox.uevents import send_uevent
from e2e.sandbox.waiting import until_equal
from e2e.suites.maintenance import images
from gpuyard.simulator.nvidia import persistence


def wait_for_event(site, plan, state, retries=0):
    def matches(status):
        return [(own["state"], own["retryCount"]) for own in status["events"]] == [(state, retries)]

    return site.wait_for_status(f"{RECOVERY}/{plan}", matches)["events"][0]


def test_a_reset_waits_for_approval_and_is_judged_by_the_gpus_health(site, kubelet_nodes):
    kubelet_nodes[1].load_image(images.XPU_SMI)
    site.begin(disruption={"maxUnavailable": 2})
    nvidia, intel = site.real(kubelet_nodes[0], "h100:2"), site.real(kubelet_nodes[1], "b60")
    with nvidia.host.change() as machine:
        persistence.start_daemon(machine)
    intel.set_card(0, faults=["stubborn"])
    site.wait_for_phases(intel, "Ready")
    with intel.node.space.network():
        send_uevent("change", SLOTS[0], "card1", WEDGED="bus-reset")
    spec = {"deviceId": "0xe211", "defaultResetType": "slot", "xpuSmi": {"image": images.XPU_SMI.name}}
    approval = {"selector": {"recoveryType": "slot"}, "persistent": True}
    site.put(RECOVERY, "GPURecoveryPlan", "b60", spec | {"maxRetries": 0, "approvals": [approval]})

    site.put(RECOVERY, "GPURecoveryPlan", "h100", {"deviceId": "0x2330", "defaultResetType": "nvidia"})
    nvidia.wait_for_offer(GPU[:2])
    nvidia.host.fault(SLOTS[0], "xid=79")
    nvidia.wait_for_offer(GPU[1:2])
    nvidia.run_pod("neighbour")
    event = wait_for_event(site, "h100", "waiting-approval")["id"]
    assert event == "evt-node-0-nvidia-18-00-0"
    assert event in site.kubectl_gpu("recovery", "list").stdout
    assert "several events" in site.kubectl_gpu("recovery", "approve", "evt-", code=1).stderr
    assert "would approve" in site.kubectl_gpu("recovery", "approve", event, "--dry-run").stdout
    assert (site.marks(nvidia), site.living()) == ((False, []), ["neighbour"])

    site.kubectl_gpu("recovery", "approve", "EVT-node-0", "--comment=INC-7")
    blocker = "default/neighbour: no controller would replace it, and drain.force is off"
    site.wait_for_status(f"{RECOVERY}/h100", lambda status: blocker in str(status["events"]))
    assert blocker in site.kubectl_gpu("recovery", "list").stdout
    assert (site.marks(nvidia), site.living()) == ((False, []), ["neighbour"])
    site.put(RECOVERY, "GPURecoveryPlan", "h100", {"drain": {"force": True}})
    wait_for_event(site, "h100", "succeeded")
    nvidia.wait_for_offer(GPU[:2])
    assert (site.marks(nvidia), site.living()) == ((False, []), [])
    assert [card.open_in for card in nvidia.host.machine.cards] == [[persistence.DAEMON]] * 2
    (used,) = site.api.get(f"{RECOVERY}/h100")["spec"]["approvals"]
    assert (used["consumed"], used["comment"]) == (True, "INC-7")

    # Its Job exited with 0. With its retries spent, the standing approval no longer counts.
    event = wait_for_event(site, "b60", "failed", 1)
    assert ("wedged" in event["stateMessage"], site.marks(intel)) == (True, (False, []))
    intel.set_card(0, faults=[])
    site.kubectl_gpu("recovery", "approve", event["id"])
    wait_for_event(site, "b60", "succeeded", 1)
    until_equal(
        lambda: site.values("gpu_recovery_outcomes_total", "result", plan="b60"),
        {"failed": 1, "succeeded": 1},
    )


def test_a_maintenance_changes_the_mig_mode_once_the_dcgm_exporter_has_left(site, kubelet_nodes):
    site.begin()
    rig = site.real(kubelet_nodes[0], "a100,l4")
    with rig.host.change() as machine:
        machine.cards[0].open_in = ["dcgm-exporter"]
        persistence.start_daemon(machine)
    rig.wait_for_offer(GPU[:2])
    rig.run_pod("neighbour", request(cel=f"device.attributes['{NVIDIA}'].productName.contains('L4')"))
    site.callback(rig.label, {"nvidia.com/mig.config": None})
    rig.label({"nvidia.com/mig.config": "all-3g.20gb"})
    site.wait_for_labels(rig, **{"nvidia.com/mig.config.state": "failed"})

    # The exporter's DaemonSet selects no node here, so this pod stands in for its pod.
    container = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", SLEEP_FOREVER]}
    spec = {"nodeName": rig.node.name, "serviceAccountName": "gpuyard-monitor", "containers": [container]}
    site.add(pods("gpuyard"), "exporter", {"app.kubernetes.io/name": "gpuyard-dcgm-exporter"}, spec=spec)
    site.change(resourceMonitoring=True, dcgmExporter={"image": "vendor.test/dcgm-exporter:1"})
    try:
        site.wait_for_condition(rig, "GPUMaintenance", "Releasing", "waiting for gpuyard/exporter to end")
        site.wait_for_labels(rig, **{"nvidia.com/mig.config.state": "pending"})
        rig.set_card(0, open_in=[persistence.DAEMON])
    finally:
        site.api.delete(f"{pods('gpuyard')}/exporter")
    site.wait_for_labels(rig, **{"nvidia.com/mig.config.state": "success"})
    assert (rig.wait_for_event("GPUMaintenanceEnded"), len(rig.instances())) == ("mig-mode/node-0 is done", 2)
    assert (site.marks(rig), site.living()) == ((False, []), ["neighbour"])
