"""A bad GPU leaves service, on a cluster that keeps device taints."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from e2e.sandbox.cluster_env import of_kind, serials
from e2e.sandbox.controller_env import policy
from e2e.sandbox.kubeapi import POLICIES, SLICES, claims, pods
from e2e.sandbox.names import GPU, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.processes import children, why_no_namespaces
from e2e.sandbox.uevents import send_uevent
from e2e.sandbox.waiting import until, until_equal
from gpuyard.controller.clusterpolicy.stored_defaults import has_defaulted_unknown_xids
from gpuyard.simulator.partitions import write_mig

UNHEALTHY = "gpuyard.dev/unhealthy"


def health(status):
    return next(c for c in status["conditions"] if c["type"] == "HardwareHealthy")


def in_pod_status(rig, name):
    (container,) = rig.pod(name)["status"]["containerStatuses"]
    return [
        r["health"] for claim in container.get("allocatedResourcesStatus", ()) for r in claim["resources"]
    ]


def test_xid_79_taints_one_gpu_shows_everywhere_outlives_the_agent_and_goes_when_healed(site, real, gpuyard):
    site.open()
    real.simulate("h100:3")
    real.start()
    real.run_pod("gpu")  # Kubernetes 1.34 shows health only where the claim is named as in the pod.
    until("its health", lambda: in_pod_status(real, "gpu") == ["Healthy"])
    assert gpuyard("simulate", "fault", real.host.root, "--gpu", SLOTS[0], "xid=79").returncode == 0
    real.wait_for_taints({GPU[0]: {UNHEALTHY: "Xid"}})
    until("the kubelet to know", lambda: in_pod_status(real, "gpu") == ["Unhealthy"])
    status = site.wait_for_phases(real, "Failed", "Ready", "Ready")[0]
    assert (health(status)["reason"], [fault["xid"] for fault in status["faults"]]) == ("Xid", [79])
    assert serials(real)[0] in real.wait_for_event("GPUUnhealthy")
    assert real.values("gpuyard_gpu_healthy") == [0, 1, 1]
    site.wait_for("Ready", "Ready", "GPUs on offer: 2")

    real.delete_pod("gpu")
    before = real.api.slices(real.node.name)
    real.restart()
    real.run_pod("next")
    assert (real.gpu_nodes("next"), real.api.slices(real.node.name)) == (["nvidia1"], before)
    real.run_pod("diagnosis", request(tolerations=[{"key": UNHEALTHY, "operator": "Exists"}]))
    assert (real.gpu_nodes("diagnosis"), len(real.events("GPUUnhealthy"))) == (["nvidia0"], 1)

    assert gpuyard("simulate", "fault", real.host.root, "--gpu", SLOTS[0], "clear").returncode == 0
    real.wait_for_taints({})
    assert "faults" not in site.wait_for_phases(real, "Ready", "Ready", "Ready")[0]
    entries = site.history(
        lambda found: all(of_kind(found, "fault", "end")[:1] or [()]), gpu=serials(real)[0]
    )
    assert of_kind(entries, "fault", "fault", "xid") == [("Xid", 79)]


def test_application_xids_are_held_against_the_pod_and_the_others_against_the_gpu(site, real):
    site.open("dp")
    real.simulate("h100:5")
    real.start("--mode=dp", "--ignored-xids=120")
    real.wait_for_allocatable({NVIDIA_GPU: 5})
    real.run_plain_pod("sloppy", {NVIDIA_GPU: 1})
    (held,) = until("its holder", lambda: real.holders(pod="sloppy", container="main"))
    own = held.labels["slot"]
    others = [slot for slot in SLOTS[:5] if slot != own]
    for xid in (13, 31, 31, 94):
        real.host.fault(own, f"xid={xid}")
    real.host.fault(others[3], "xid=120")
    until("all five", lambda: sum(real.values("gpuyard_gpu_xid_errors_total")) == 5)
    assert real.values("gpuyard_gpu_xid_errors_total", xid="31", slot=own) == [2]
    entries = site.history(lambda found: len(of_kind(found, "fault")) == 3, pod="default/sloppy")
    assert sorted(of_kind(entries, "fault", "fault", "xid", "pod")) == [
        ("ApplicationXid", xid, "default/sloppy") for xid in (13, 31, 94)
    ]
    assert (real.values("gpuyard_gpu_healthy"), real.events("GPUUnhealthy")) == ([1] * 5, [])

    for slot, xid in zip(others, (79, 109, 140), strict=False):
        real.host.fault(slot, f"xid={xid}")
    real.wait_for_allocatable({NVIDIA_GPU: 2})
    assert {(s.labels["slot"], s.labels["kind"]) for s in real.metric("gpuyard_gpu_fault")} == {
        (slot, "Xid") for slot in others[:3]
    }
    assert real.values("DCGM_FI_DEV_XID_ERRORS", err_code="109") == [109]

    for slot in others[:3]:
        real.host.fault(slot, "clear")
    real.wait_for_allocatable({NVIDIA_GPU: 5})
    real.restart("--mode=dp", "--ignored-xids=120")
    assert real.values("gpuyard_gpu_healthy") == [1] * 5
    assert real.values("gpuyard_gpu_xid_errors_total", xid="31") == [2]
    assert real.values("DCGM_FI_DEV_XID_ERRORS", err_code="109") == []


def test_five_faults_make_one_short_taint_and_a_command_clears_all_but_the_heat(site):
    site.open()
    rig = site.node("h100:2")
    with rig.host.change() as machine:  # ECC is off.
        machine.cards[1].nvml = {k: v for k, v in machine.cards[1].nvml.items() if not k.startswith("ecc_")}
    rig.start()
    rig.host.fault(SLOTS[0], "xid=48")
    rig.wait_for_taints({GPU[0]: {UNHEALTHY: "Xid"}})
    for fault in ("ecc", "remap", "overheat"):
        rig.host.fault(SLOTS[0], fault)
    rig.set_nvml(0, **{"field.162": 1})
    until("five faults", lambda: len(site.physical(rig)[0]["status"].get("faults", ())) == 5)
    sick, well = site.wait_for_phases(rig, "Failed", "Ready")
    assert (health(sick)["message"].count("; "), health(well)["status"]) == (4, "True")
    until_equal(lambda: (rig.taints(), len(rig.events("GPUUnhealthy"))), ({GPU[0]: {UNHEALTHY: "Xid"}}, 1))
    assert rig.values("gpuyard_gpu_ecc_errors_total", slot=SLOTS[1]) == []

    assert "would clear" in site.kubectl_gpu("clear-faults", serials(rig)[0], "--dry-run").stdout
    assert len(json.loads(site.kubectl_gpu("clear-faults", serials(rig)[0], "-ojson").stdout)["cleared"]) == 5
    rig.wait_for_taints({GPU[0]: {UNHEALTHY: "CoreTemperature"}})
    rig.agent.process.stop()
    with rig.host.change() as machine:  # Without a limit of its own, only the threshold counts.
        del machine.cards[0].nvml["tlimit"]
    rig.start("--core-temperature-threshold=110")
    rig.wait_for_taints({})


def test_a_hang_is_a_fault_while_metrics_and_the_other_gpus_go_on(site):
    site.open()
    rig = site.node("h100:3")
    rig.start("--driver-timeout=3")
    claim = rig.allocate("held", GPU[0])
    assert not rig.prepare(claim).error
    rig.host.fault(SLOTS[0], "hang")
    rig.unprepare(claim)
    rig.wait_for_offer(GPU[1:3])
    assert health(site.wait_for_phases(rig, "Failed", "Ready", "Ready")[0])["reason"] == "Hung"
    assert [s.labels["kind"] for s in rig.metric("gpuyard_gpu_fault")] == ["Hung"]
    assert [s.labels["slot"] for s in rig.metric("gpuyard_gpu_power_watts")] == SLOTS[1:3]
    rig.host.fault(SLOTS[1], "xid=79")
    rig.wait_for_taints({GPU[1]: {UNHEALTHY: "Xid"}})
    until("several retries", lambda: rig.values("gpuyard_gpu_sample_age_seconds", slot=SLOTS[0])[0] > 10)
    until("only the reader and a spare", lambda: len(children(rig.agent.process.pid)) <= 2)


def test_a_gpu_that_dies_with_no_xid_is_unhealthy_under_its_serial(site):
    rig = site.node("h100:3")
    rig.start()
    names = serials(rig)
    rig.agent.process.stop()
    with rig.host.change() as machine:
        machine.nvml["cards"] = f"{SLOTS[0]} {SLOTS[2]}"
        del machine.cards[2]
    rig.start()
    found = {s.labels["serial"]: s.labels["kind"] for s in rig.metric("gpuyard_gpu_fault")}
    assert (found, list(rig.devices())) == ({names[1]: "DriverUnusable", names[2]: "Lost"}, GPU[:1])


def test_an_xid_that_no_agent_heard_shows_in_the_drivers_wish_and_a_reboot_clears_one_that_was_heard(site):
    rig = site.node("h100:2")
    rig.host.fault(SLOTS[0], "xid=79")
    rig.start()
    assert until("the slice", rig.devices)[GPU[0]]["taints"][0]["value"] == "ResetRequired"
    with rig.host.change() as machine:  # As a driver that has no recovery action.
        del machine.cards[1].nvml["field.230"]
        machine.cards[1].xids.append(119)
    rig.wait_for_taints({GPU[0]: {UNHEALTHY: "ResetRequired"}, GPU[1]: {UNHEALTHY: "Xid"}})

    old = rig.agent
    rig.start("--no-device-taints")
    old.process.stop(signal.SIGKILL)
    until(
        "both to be withdrawn",
        lambda: not rig.api.get(SLICES, fieldSelector=f"spec.nodeName={rig.node.name}")["items"],
    )
    rig.agent.process.stop()
    with rig.host.change() as machine:
        machine.boot_id, machine.cards[0].faults = "another", []
    rig.start()
    rig.wait_for_offer(GPU[:2])
    rig.wait_for_taints({})


@pytest.mark.skipif(bool(why_no_namespaces()), reason="the kernel's events need a network of our own")
def test_intel_cards_that_are_wedged_hot_or_in_survivability_mode(site):
    site.open()
    rig = site.node("b60:4")
    rig.start()
    names = sorted(until("the slice", rig.devices))
    send_uevent("change", SLOTS[3], "card4", WEDGED="none")
    send_uevent("change", SLOTS[0], "card1", WEDGED="rebind,bus-reset")
    rig.host.fault(SLOTS[1], "overheat")
    rig.host.fault(SLOTS[2], "hang")
    statuses = site.wait_for_phases(rig, "Failed", "Failed", "Failed", "Ready")
    assert [health(s)["reason"] for s in statuses] == [
        "Wedged",
        "CoreTemperature",
        "Survivability",
        "Answering",
    ]
    rig.restart()
    rig.wait_for_taints({names[0]: {UNHEALTHY: "Wedged"}, names[1]: {UNHEALTHY: "CoreTemperature"}})
    assert [d["attributes"]["health"]["string"] for d in rig.devices().values()] == ["Unhealthy"] * 2 + [
        "Healthy"
    ]
    with rig.host.change() as machine:
        machine.cards[0].bindings += 1
        machine.cards[1].faults = machine.cards[2].faults = []
    site.wait_for_phases(rig, *["Ready"] * 4)


def test_an_xid_of_one_mig_instance_taints_and_evicts_only_there(site, real):
    site.open()
    site.change(health={"evictPods": True}, disruption={"podDeletion": {"force": True}})
    real.simulate("h100")
    write_mig(real.host.root, SLOTS[0], [(19, start, [1]) for start in range(3)])
    real.start()
    first, second, _ = sorted(until("the instances", real.devices))
    real.run_pod("sick", request("mig.nvidia.com"))
    real.run_pod("gpu", request("mig.nvidia.com"))
    assert [real.allocated(name) for name in ("sick", "gpu")] == [[first], [second]]

    real.host.fault(SLOTS[0], "xid=31,gi=1,ci=0")
    entries = site.history(lambda found: of_kind(found, "fault"), gpu=serials(real)[0])
    assert of_kind(entries, "fault", "xid", "pod") == [(31, "default/sick")]

    real.host.fault(SLOTS[0], "xid=109,gi=1,ci=0")
    real.wait_for_taints({first: {UNHEALTHY: "Xid"}})
    assert [fault["device"] for fault in site.wait_for_phases(real, "Failed")[0]["faults"]] == [first]
    until("one eviction", lambda: not real.api.exists(f"{pods('default')}/sick"))
    assert ("deletionTimestamp" in real.pod("gpu")["metadata"], in_pod_status(real, "gpu")) == (
        False,
        ["Healthy"],
    )


def test_a_gpu_is_withheld_without_blame_while_its_fabric_is_not_up_or_a_stale_claim_has_it(site):
    site.open()
    rig = site.node("h100,a100,l4")
    rig.set_nvml(0, fabric_state=2)
    rig.start()
    rig.wait_for_offer(GPU[1:3])
    waiting = site.wait_for_phases(rig, "Initializing", "Ready", "Ready")[0]
    assert ("fabric is not up" in waiting["message"], health(waiting)["status"]) == (True, "Unknown")
    claim = rig.allocate("early", GPU[0])
    assert "fabric is not up" in rig.prepare(claim).error
    rig.set_nvml(0, fabric_state=3)
    rig.wait_for_offer(GPU[:3])
    assert not rig.prepare(claim).error

    rig.api.delete(f"{claims(rig.namespace)}/early")
    rig.wait_for_offer(GPU[1:3])
    assert "/early is no longer allocated" in rig.wait_for_event("GPUWithheld")
    rig.set_nvml(0, fabric_state=2)
    rig.restart("--no-wait-for-fabric")
    assert sorted(rig.devices()) == GPU[1:3]
    rig.unprepare(claim)
    rig.wait_for_offer(GPU[:3])
    assert of_kind(site.history(gpu=serials(rig)[0]), "fault") == []


def test_the_former_default_for_unknown_xids_leaves_a_policy_and_a_chosen_value_stays(site, tmp_path):
    path, kubectl = f"{POLICIES}/default", site.cluster.kubectl
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/health/properties/xids"

    def set_default(operation):
        change = [{"op": operation, "path": f"{field}/properties/unknown/default", "value": "hardware"}]
        kubectl("patch", "crd", "clusterpolicies.gpuyard.dev", "--type=json", f"--patch={json.dumps(change)}")
        trial = policy("trial", health={"xids": {}})

        def is_served():
            xids = site.api.create(POLICIES, trial, dryRun="All")["spec"]["health"]["xids"]
            return ("unknown" in xids) == (operation == "add")

        until("the CRD's change", is_served)

    def apply(name, *flags, **xids):
        (file := tmp_path / "policy.json").write_text(json.dumps(policy(name, health={"xids": xids})))
        return json.loads(kubectl("apply", "--show-managed-fields", "-ojson", f"--filename={file}", *flags))

    set_default("add")
    try:
        for flags in (["--dry-run=server"], ["--dry-run=server", "--server-side"]):
            assert has_defaulted_unknown_xids(apply("defaulted", *flags, ignored=[109]))
            assert not has_defaulted_unknown_xids(apply("chosen", *flags, unknown="hardware"))
        assert apply("default", ignored=[109])["spec"]["health"]["xids"]["unknown"] == "hardware"
    finally:
        set_default("remove")
    site.start()
    site.wait_for_event("StoredDefaultRemoved")
    assert site.api.get(path)["spec"]["health"]["xids"] == {"ignored": [109]}
    site.change(health={"xids": {"unknown": "hardware"}})
    assert "--unknown-xids=hardware" in site.agent_pod()["containers"][0]["args"]


def test_a_fault_that_came_while_the_disk_was_full_outlives_the_agent_and_the_nodes_name(site, real):
    real.simulate("h100:2")
    real.state_dir.mkdir(parents=True, exist_ok=True)
    # The mount goes with its folder, which the site removes at the end.
    real.node.space.run("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", real.state_dir)
    disk = Path(f"/proc/{real.node.space.pid}/root{real.state_dir}")
    real.start()
    until("the first save", lambda: SLOTS[0] in (disk / "health.json").read_text())
    with pytest.raises(OSError, match="No space left"):
        (disk / "ballast").write_bytes(bytes(9 * 2**20))
    real.host.fault(SLOTS[0], "xid=54")  # The driver asks for nothing after it, so no check finds it again.
    until("it to be saved", lambda: "Xid 54" in (disk / "health.json").read_text())
    real.agent.process.stop(signal.SIGKILL)

    renamed = site.node()
    renamed.host = real.host
    renamed.state_dir.mkdir(parents=True)
    for name in ("health.json", "cards.json"):
        shutil.copy(disk / name, renamed.state_dir)
    real.host.fault(SLOTS[1], "lost")
    renamed.start()
    renamed.wait_for_taints({GPU[0]: {UNHEALTHY: "Xid"}})
    assert renamed.values("gpuyard_gpu_fault", kind="Lost", serial=serials(real)[1]) == [1]
