"""A bad GPU leaves service, on a cluster that keeps device taints."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from e2e.sandbox.controller_env import entries_of_kind
from e2e.sandbox.kubeapi import POLICIES, SLICES, claims, pods
from e2e.sandbox.manifests import policy, request
from e2e.sandbox.names import GPU, NVIDIA_GPU, SLOTS
from e2e.sandbox.processes import children, why_no_namespaces
from e2e.sandbox.uevents import send_uevent
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.controller.clusterpolicy.stored_defaults import has_defaulted_unknown_xids
from gpuyard.simulator.partitions import write_mig

UNHEALTHY = "gpuyard.dev/unhealthy"


def health(status):
    return next(c for c in status["conditions"] if c["type"] == "HardwareHealthy")


def in_pod_status(node, name):
    (container,) = node.pod(name)["status"]["containerStatuses"]
    return [
        r["health"] for claim in container.get("allocatedResourcesStatus", ()) for r in claim["resources"]
    ]


class TestFatalXid(Scenario):
    def test_it_taints_one_gpu(self, env, real_node, gpuyard):
        env.controller.start_with_policy()
        real_node.simulate("h100:3")
        real_node.start_agent()
        real_node.run_pod("gpu")  # Kubernetes 1.34 shows health only where the claim is named as in the pod.
        until("its health", lambda: in_pod_status(real_node, "gpu") == ["Healthy"])
        assert gpuyard("simulate", "fault", real_node.host.root, "--gpu", SLOTS[0], "xid=79").returncode == 0
        real_node.wait_for_device_taints({GPU[0]: {UNHEALTHY: "Xid"}})

    def test_it_shows_everywhere(self, env, real_node):
        until("the kubelet to know", lambda: in_pod_status(real_node, "gpu") == ["Unhealthy"])
        status = real_node.wait_for_phases("Failed", "Ready", "Ready")[0]
        assert health(status)["reason"] == "Xid"
        assert [fault["xid"] for fault in status["faults"]] == [79]
        assert real_node.serials()[0] in real_node.wait_for_event("GPUUnhealthy")
        assert real_node.metric_values("gpuyard_gpu_healthy") == [0, 1, 1]
        env.controller.wait_for_condition("Ready", "Ready", "the nodes advertise 2 GPUs")

    def test_the_taint_outlives_the_agent(self, real_node):
        real_node.delete_pod("gpu")
        before = real_node.api.slices(real_node.name)
        real_node.restart_agent()
        real_node.run_pod("next")
        assert real_node.gpu_device_nodes("next") == ["nvidia1"]
        assert real_node.api.slices(real_node.name) == before

    def test_a_pod_that_tolerates_it_gets_the_gpu(self, real_node):
        real_node.run_pod("diagnosis", request(tolerations=[{"key": UNHEALTHY, "operator": "Exists"}]))
        assert real_node.gpu_device_nodes("diagnosis") == ["nvidia0"]
        assert len(real_node.events("GPUUnhealthy")) == 1

    def test_it_goes_once_the_gpu_is_healed(self, real_node, gpuyard):
        assert gpuyard("simulate", "fault", real_node.host.root, "--gpu", SLOTS[0], "clear").returncode == 0
        real_node.wait_for_device_taints({})
        assert "faults" not in real_node.wait_for_phases("Ready", "Ready", "Ready")[0]

    def test_the_history_keeps_it(self, env, real_node):
        entries = env.controller.history(
            lambda found: all(entries_of_kind(found, "fault", "end")[:1] or [()]), gpu=real_node.serials()[0]
        )
        assert entries_of_kind(entries, "fault", "fault", "xid") == [("Xid", 79)]


class TestXidClasses(Scenario):
    def test_an_application_xid_is_recorded_against_the_pod(self, env, real_node):
        env.controller.start_with_policy("dp")
        real_node.simulate("h100:5")
        real_node.start_agent("--mode=dp", "--ignored-xids=120")
        real_node.wait_for_allocatable({NVIDIA_GPU: 5})
        real_node.run_pod_with_limits("sloppy", {NVIDIA_GPU: 1})
        (consumer,) = until(
            "its consumer", lambda: real_node.consumer_samples(pod="sloppy", container="main")
        )
        slot_in_use = consumer.labels["slot"]
        self.others = [slot for slot in SLOTS[:5] if slot != slot_in_use]
        for xid in (13, 31, 31, 94):
            real_node.host.fault(slot_in_use, f"xid={xid}")
        real_node.host.fault(self.others[3], "xid=120")
        # After Xid 120, the driver logs that it wants a reset. That line is an Xid 154.
        until_equal(
            lambda: {
                s.labels["xid"]: s.value for s in real_node.metric_samples("gpuyard_gpu_xid_errors_total")
            },
            {"13": 1, "31": 2, "94": 1, "120": 1, "154": 1},
        )
        assert real_node.metric_values("gpuyard_gpu_xid_errors_total", xid="31", slot=slot_in_use) == [2]
        entries = env.controller.history(
            lambda found: len(entries_of_kind(found, "fault")) == 3, pod="default/sloppy"
        )
        assert sorted(entries_of_kind(entries, "fault", "fault", "xid", "pod")) == [
            ("ApplicationXid", xid, "default/sloppy") for xid in (13, 31, 94)
        ]
        assert real_node.metric_values("gpuyard_gpu_healthy") == [1] * 5
        assert real_node.events("GPUUnhealthy") == []

    def test_any_other_xid_takes_the_gpu_out_of_service(self, real_node):
        for slot, xid in zip(self.others, (79, 109, 140), strict=False):
            real_node.host.fault(slot, f"xid={xid}")
        real_node.wait_for_allocatable({NVIDIA_GPU: 2})
        assert {
            (s.labels["slot"], s.labels["kind"]) for s in real_node.metric_samples("gpuyard_gpu_fault")
        } == {(slot, "Xid") for slot in self.others[:3]}
        assert real_node.metric_values("DCGM_FI_DEV_XID_ERRORS", err_code="109") == [109]

    def test_the_counts_outlive_the_faults(self, real_node):
        for slot in self.others[:3]:
            real_node.host.fault(slot, "clear")
        real_node.wait_for_allocatable({NVIDIA_GPU: 5})
        real_node.restart_agent("--mode=dp", "--ignored-xids=120")
        assert real_node.metric_values("gpuyard_gpu_healthy") == [1] * 5
        assert real_node.metric_values("gpuyard_gpu_xid_errors_total", xid="31") == [2]
        assert real_node.metric_values("DCGM_FI_DEV_XID_ERRORS", err_code="109") == []


class TestFiveFaultsOnOneGpu(Scenario):
    def test_they_make_one_taint(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("h100:2")
        with self.node.host.change() as machine:  # ECC is off.
            machine.cards[1].nvml = {
                k: v for k, v in machine.cards[1].nvml.items() if not k.startswith("ecc_")
            }
        self.node.start_agent()
        self.node.host.fault(SLOTS[0], "xid=48")
        self.node.wait_for_device_taints({GPU[0]: {UNHEALTHY: "Xid"}})
        for fault in ("ecc", "remap", "overheat"):
            self.node.host.fault(SLOTS[0], fault)
        self.node.set_nvml(0, **{"field.162": 1})
        until("five faults", lambda: len(self.node.physical_gpus()[0]["status"].get("faults", ())) == 5)
        sick, well = self.node.wait_for_phases("Failed", "Ready")
        assert health(sick)["message"].count("; ") == 4
        assert health(well)["status"] == "True"
        until_equal(
            lambda: (self.node.device_taints(), len(self.node.events("GPUUnhealthy"))),
            ({GPU[0]: {UNHEALTHY: "Xid"}}, 1),
        )

    def test_a_gpu_with_ecc_off_has_no_ecc_series(self):
        assert self.node.metric_values("gpuyard_gpu_ecc_errors_total", slot=SLOTS[1]) == []

    def test_a_command_clears_all_but_the_heat(self, env):
        assert "would clear" in env.kubectl_gpu("clear-faults", self.node.serials()[0], "--dry-run").stdout
        assert (
            len(
                json.loads(env.kubectl_gpu("clear-faults", self.node.serials()[0], "-ojson").stdout)[
                    "cleared"
                ]
            )
            == 5
        )
        self.node.wait_for_device_taints({GPU[0]: {UNHEALTHY: "CoreTemperature"}})

    def test_a_higher_threshold_clears_the_heat(self):
        self.node.agent.process.stop()
        with self.node.host.change() as machine:  # Without a limit of its own, only the threshold counts.
            del machine.cards[0].nvml["tlimit"]
        self.node.start_agent("--core-temperature-threshold=110")
        self.node.wait_for_device_taints({})


class TestHungGpu(Scenario):
    def test_the_hang_is_a_fault(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("h100:3")
        self.node.start_agent("--driver-timeout=3")
        claim = self.node.allocate("held", GPU[0])
        assert not self.node.prepare(claim).error
        self.node.host.fault(SLOTS[0], "hang")
        self.node.unprepare(claim)
        self.node.wait_for_devices(GPU[1:3])
        assert health(self.node.wait_for_phases("Failed", "Ready", "Ready")[0])["reason"] == "Hung"
        assert [s.labels["kind"] for s in self.node.metric_samples("gpuyard_gpu_fault")] == ["Hung"]

    def test_the_other_gpus_are_still_watched(self):
        assert [s.labels["slot"] for s in self.node.metric_samples("gpuyard_gpu_power_watts")] == SLOTS[1:3]
        self.node.host.fault(SLOTS[1], "xid=79")
        self.node.wait_for_device_taints({GPU[1]: {UNHEALTHY: "Xid"}})

    def test_retries_leave_no_processes_behind(self):
        until(
            "several retries",
            lambda: self.node.metric_values("gpuyard_gpu_sample_age_seconds", slot=SLOTS[0])[0] > 10,
        )
        until("only the reader and a spare", lambda: len(children(self.node.agent.process.pid)) <= 2)


def test_a_gpu_that_dies_with_no_xid_is_unhealthy_under_its_serial(env):
    node = env.add_node("h100:3")
    node.start_agent()
    names = node.serials()
    node.agent.process.stop()
    with node.host.change() as machine:
        machine.nvml["cards"] = f"{SLOTS[0]} {SLOTS[2]}"
        del machine.cards[2]
    node.start_agent()
    found = {s.labels["serial"]: s.labels["kind"] for s in node.metric_samples("gpuyard_gpu_fault")}
    assert found == {names[1]: "DriverUnusable", names[2]: "Lost"}
    node.wait_for_devices(GPU[:1])


class TestXidsAcrossRestarts(Scenario):
    def test_an_xid_that_no_agent_heard_shows_as_the_drivers_recovery_action(self, env):
        self.node = env.add_node("h100:2")
        self.node.host.fault(SLOTS[0], "xid=79")
        self.node.start_agent()
        assert until("the slice", self.node.devices)[GPU[0]]["taints"][0]["value"] == "ResetRequired"
        with self.node.host.change() as machine:  # As a driver that has no recovery action.
            del machine.cards[1].nvml["field.230"]
            machine.cards[1].xids.append(119)
        self.node.wait_for_device_taints({GPU[0]: {UNHEALTHY: "ResetRequired"}, GPU[1]: {UNHEALTHY: "Xid"}})

    def test_without_taints_both_gpus_are_withdrawn(self):
        old = self.node.agent
        self.node.start_agent("--no-device-taints")
        old.process.stop(signal.SIGKILL)
        until(
            "both to be withdrawn",
            lambda: not self.node.api.get(SLICES, fieldSelector=f"spec.nodeName={self.node.name}")["items"],
        )

    def test_a_reboot_clears_both(self):
        self.node.agent.process.stop()
        with self.node.host.change() as machine:
            machine.boot_id = "another"
            machine.cards[0].faults = []
        self.node.start_agent()
        self.node.wait_for_devices(GPU[:2])
        self.node.wait_for_device_taints({})


@pytest.mark.skipif(bool(why_no_namespaces()), reason="the kernel's events need a network of our own")
class TestIntelFaults(Scenario):
    def test_each_kind_of_fault_fails_its_gpu(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("b60:4")
        self.node.start_agent()
        self.names = sorted(until("the slice", self.node.devices))
        send_uevent("change", SLOTS[3], "card4", WEDGED="none")
        send_uevent("change", SLOTS[0], "card1", WEDGED="rebind,bus-reset")
        self.node.host.fault(SLOTS[1], "overheat")
        self.node.host.fault(SLOTS[2], "hang")
        statuses = self.node.wait_for_phases("Failed", "Failed", "Failed", "Ready")
        assert [health(s)["reason"] for s in statuses] == [
            "Wedged",
            "CoreTemperature",
            "Survivability",
            "Answering",
        ]

    def test_the_faults_outlive_the_agent(self):
        self.node.restart_agent()
        self.node.wait_for_device_taints(
            {self.names[0]: {UNHEALTHY: "Wedged"}, self.names[1]: {UNHEALTHY: "CoreTemperature"}}
        )
        assert [d["attributes"]["health"]["string"] for d in self.node.devices().values()] == [
            "Unhealthy"
        ] * 2 + ["Healthy"]

    def test_the_gpus_return_once_they_are_healed(self):
        with self.node.host.change() as machine:
            machine.cards[0].bindings += 1
            machine.cards[1].faults = machine.cards[2].faults = []
        self.node.wait_for_phases(*["Ready"] * 4)


class TestXidOfOneMigInstance(Scenario):
    def test_an_application_xid_is_recorded_against_that_instances_pod(self, env, real_node):
        env.controller.start_with_policy()
        env.controller.change_policy(health={"evictPods": True}, disruption={"podDeletion": {"force": True}})
        real_node.simulate("h100")
        write_mig(real_node.host.root, SLOTS[0], [(19, start, [1]) for start in range(3)])
        real_node.start_agent()
        self.first, second, _ = sorted(until("the instances", real_node.devices))
        real_node.run_pod("sick", request("mig.nvidia.com"))
        real_node.run_pod("gpu", request("mig.nvidia.com"))
        assert [real_node.allocated_devices(name) for name in ("sick", "gpu")] == [[self.first], [second]]

        real_node.host.fault(SLOTS[0], "xid=31,gi=1,ci=0")
        entries = env.controller.history(
            lambda found: entries_of_kind(found, "fault"), gpu=real_node.serials()[0]
        )
        assert entries_of_kind(entries, "fault", "xid", "pod") == [(31, "default/sick")]

    def test_a_fatal_xid_taints_only_that_instance(self, real_node):
        real_node.host.fault(SLOTS[0], "xid=109,gi=1,ci=0")
        real_node.wait_for_device_taints({self.first: {UNHEALTHY: "Xid"}})
        assert [fault["device"] for fault in real_node.wait_for_phases("Failed")[0]["faults"]] == [self.first]

    def test_only_that_instances_pod_is_evicted(self, real_node):
        until("one eviction", lambda: not real_node.api.exists(f"{pods('default')}/sick"))
        assert "deletionTimestamp" not in real_node.pod("gpu")["metadata"]
        assert in_pod_status(real_node, "gpu") == ["Healthy"]


class TestWithheldWithoutAFault(Scenario):
    def test_a_gpu_waits_for_its_fabric(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("h100,a100,l4")
        self.node.set_nvml(0, fabric_state=2)
        self.node.start_agent()
        self.node.wait_for_devices(GPU[1:3])
        waiting = self.node.wait_for_phases("Initializing", "Ready", "Ready")[0]
        assert "fabric is not up" in waiting["message"]
        assert health(waiting)["status"] == "Unknown"
        self.claim = self.node.allocate("early", GPU[0])
        assert "fabric is not up" in self.node.prepare(self.claim).error
        self.node.set_nvml(0, fabric_state=3)
        self.node.wait_for_devices(GPU[:3])
        assert not self.node.prepare(self.claim).error

    def test_a_gpu_is_withheld_while_a_stale_claim_has_it(self):
        self.node.api.delete(f"{claims(self.node.namespace)}/early")
        self.node.wait_for_devices(GPU[1:3])
        assert "/early is no longer allocated" in self.node.wait_for_event("GPUWithheld")
        self.node.set_nvml(0, fabric_state=2)
        self.node.restart_agent("--no-wait-for-fabric")
        assert sorted(self.node.devices()) == GPU[1:3]
        self.node.unprepare(self.claim)
        self.node.wait_for_devices(GPU[:3])

    def test_neither_is_recorded_as_a_fault(self, env):
        assert entries_of_kind(env.controller.history(gpu=self.node.serials()[0]), "fault") == []


class TestFormerDefaultForUnknownXids(Scenario):
    def test_a_defaulted_value_is_told_from_a_chosen_one(self, env, tmp_path):
        self.path = f"{POLICIES}/default"
        kubectl = env.cluster.kubectl
        field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/health/properties/xids"

        def set_default(operation):
            change = [{"op": operation, "path": f"{field}/properties/unknown/default", "value": "hardware"}]
            kubectl(
                "patch", "crd", "clusterpolicies.gpuyard.dev", "--type=json", f"--patch={json.dumps(change)}"
            )
            trial = policy("trial", health={"xids": {}})

            def is_served():
                xids = env.api.create(POLICIES, trial, dryRun="All")["spec"]["health"]["xids"]
                return ("unknown" in xids) == (operation == "add")

            until("the CRD's change", is_served)

        def apply(name, *flags, **xids):
            file = tmp_path / "policy.json"
            file.write_text(json.dumps(policy(name, health={"xids": xids})))
            return json.loads(
                kubectl("apply", "--show-managed-fields", "-ojson", f"--filename={file}", *flags)
            )

        set_default("add")
        try:
            for flags in (["--dry-run=server"], ["--dry-run=server", "--server-side"]):
                assert has_defaulted_unknown_xids(apply("defaulted", *flags, ignored=[109]))
                assert not has_defaulted_unknown_xids(apply("chosen", *flags, unknown="hardware"))
            assert apply("default", ignored=[109])["spec"]["health"]["xids"]["unknown"] == "hardware"
        finally:
            set_default("remove")

    def test_the_controller_removes_the_defaulted_value(self, env):
        env.controller.start()
        env.controller.wait_for_event("StoredDefaultRemoved")
        assert env.api.get(self.path)["spec"]["health"]["xids"] == {"ignored": [109]}

    def test_a_chosen_value_stays(self, env):
        env.controller.change_policy(health={"xids": {"unknown": "hardware"}})
        arguments = env.controller.agent_pod_spec()["containers"][0]["args"]
        (config,) = (argument for argument in arguments if argument.startswith("--policy-config="))
        assert json.loads(config.removeprefix("--policy-config="))["unknown_xids"] == "hardware"


class TestFaultOnAFullDisk(Scenario):
    def test_it_is_saved(self, env, real_node):
        real_node.simulate("h100:2")
        real_node.state_dir.mkdir(parents=True, exist_ok=True)
        # The mount goes with its folder, which the environment removes at the end.
        real_node.sandbox.space.run("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", real_node.state_dir)
        self.disk = Path(f"/proc/{real_node.sandbox.space.pid}/root{real_node.state_dir}")
        real_node.start_agent()
        until("the first save", lambda: SLOTS[0] in (self.disk / "health.json").read_text())
        with pytest.raises(OSError, match="No space left"):
            (self.disk / "ballast").write_bytes(bytes(9 * 2**20))
        real_node.host.fault(
            SLOTS[0], "xid=54"
        )  # The driver asks for nothing after it, so no check finds it again.
        until("it to be saved", lambda: "Xid 54" in (self.disk / "health.json").read_text())
        real_node.agent.process.stop(signal.SIGKILL)

    def test_it_outlives_a_rename_of_the_node(self, env, real_node):
        renamed = env.add_node()
        renamed.host = real_node.host
        renamed.state_dir.mkdir(parents=True)
        for name in ("health.json", "cards.json"):
            shutil.copy(self.disk / name, renamed.state_dir)
        real_node.host.fault(SLOTS[1], "lost")
        renamed.start_agent()
        renamed.wait_for_device_taints({GPU[0]: {UNHEALTHY: "Xid"}})
        assert renamed.metric_values("gpuyard_gpu_fault", kind="Lost", serial=real_node.serials()[1]) == [1]
