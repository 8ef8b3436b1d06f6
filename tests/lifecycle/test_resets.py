"""GPURecoveryPlans, and the reset that a change of MIG mode needs."""

from e2e.kubeapi import RECOVERY
from e2e.uevents import send_uevent
from e2e.waiting import settles
from tests.lifecycle import images
from tests.names import GPU, SLOTS


def wait_for_event(site, plan, state, retries=0):
    def matches(status):
        return [(own["state"], own["retryCount"]) for own in status["events"]] == [(state, retries)]

    return site.wait_for_status(f"{RECOVERY}/{plan}", matches)["events"][0]


def test_a_reset_waits_for_approval_and_is_judged_by_the_gpus_health(site, kubelet_nodes):
    kubelet_nodes[1].load_image(images.XPU_SMI)
    site.begin(disruption={"maxUnavailable": 2})
    nvidia, intel = site.real(kubelet_nodes[0], "h100:2"), site.real(kubelet_nodes[1], "b60")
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
    wait_for_event(site, "h100", "succeeded")
    nvidia.wait_for_offer(GPU[:2])
    assert (site.marks(nvidia), site.living()) == ((False, []), [])
    (used,) = site.api.get(f"{RECOVERY}/h100")["spec"]["approvals"]
    assert (used["consumed"], used["comment"]) == (True, "INC-7")

    # Its Job exited with 0. With its retries spent, the standing approval no longer counts.
    event = wait_for_event(site, "b60", "failed", 1)
    assert ("wedged" in event["stateMessage"], site.marks(intel)) == (True, (False, []))
    intel.set_card(0, faults=[])
    site.kubectl_gpu("recovery", "approve", event["id"])
    wait_for_event(site, "b60", "succeeded", 1)
    settles(
        lambda: site.values("gpu_recovery_outcomes_total", "result", plan="b60"),
        {"failed": 1, "succeeded": 1},
    )


def test_a_mig_mode_that_needs_a_reset_gets_one_where_the_policy_allows_it(site, kubelet_nodes):
    site.begin()
    rig = site.real(kubelet_nodes[0], "a100")
    site.layout({"migProfiles": {"3g.20gb": 2}})
    site.wait_for_reason("ModeChangePending")
    site.change(nvidia={"resetForMigMode": True})
    site.wait_for_condition(rig, "GPUValidated", "Passed", "nvidia cuda passed")
    site.wait_for_reason("Settled")
    assert (rig.wait_for_event("GPUMaintenanceEnded"), len(rig.instances())) == ("mig-mode/node-0 is done", 2)
