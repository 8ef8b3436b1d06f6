"""A card's faults are remembered wherever it goes."""

import json
import time

from e2e.sandbox.kubeapi import claims
from e2e.sandbox.manifests import request
from e2e.sandbox.names import GPU, SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.api.maintenance import VALIDATION_ANNOTATION
from gpuyard.domain.node_annotations import ValidationRecord, to_annotation
from gpuyard.domain.validation_stages import GpuValidation, StageResult
from gpuyard.inventory.serial_records import rfc3339
from gpuyard.kube.kinds import EVENT, GPU_HEALTH_RECORD, JOB

UNHEALTHY = "gpuyard.dev/unhealthy"


def record_of(env, serial):
    items = env.api.get(GPU_HEALTH_RECORD.path())["items"]
    return next((item for item in items if item["status"]["card"]["serial"] == serial), None)


def suspects(env):
    port = f"--local-port={env.controller.history_port()}"
    return json.loads(env.kubectl_gpu("suspects", port, "-ojson").stdout)


def start_job(env, node, gpus):
    devices = {"requests": [request(count=gpus)]}
    env.api.create(claims("default"), {"metadata": {"name": "train"}, "spec": {"devices": devices}})
    container = {"name": "main", "image": "busybox:1.37", "command": ["sleep", "3600"]}
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "nodeSelector": {"kubernetes.io/hostname": node.name},
        "resourceClaims": [{"name": "gpu", "resourceClaimName": "train"}],
        "containers": [container | {"resources": {"claims": [{"name": "gpu"}]}}],
    }
    env.api.create(JOB.path("default"), {"metadata": {"name": "train"}, "spec": {"template": {"spec": pod}}})


class TestHealthRecords(Scenario):
    def test_the_same_error_on_a_jobs_cards_blames_the_job(self, env, real_node):
        env.controller.start_with_policy()
        real_node.simulate("h100:4")
        real_node.start_agent()
        self.other = env.add_schedulable_node("h100:2")
        start_job(env, real_node, 3)
        try:
            env.controller.history(
                lambda found: any(entry.get("workload") == "Job/train" for entry in found),
                gpu=real_node.serials()[2],
            )
            for slot in SLOTS[:3]:
                real_node.host.fault(slot, "xid=109")
            selector = "reason=GPUFaultsBlamedOnWorkload"
            (event,) = until(
                "the Event", lambda: env.api.get(EVENT.path("default"), fieldSelector=selector)["items"]
            )
            assert (
                event["involvedObject"]["uid"] == env.api.get(JOB.path("default", "train"))["metadata"]["uid"]
            )
        finally:
            env.api.delete(JOB.path("default", "train"), propagationPolicy="Background")
        (blamed,) = suspects(env)["workloads"]
        assert (blamed["namespace"], blamed["workload"], blamed["cards"]) == ("default", "Job/train", 3)
        assert "train" not in json.dumps(env.api.get(GPU_HEALTH_RECORD.path()))

    def test_a_fault_follows_its_card_to_another_node(self, env, real_node, gpuyard):
        self.serial = real_node.serials()[3]
        real_node.host.fault(SLOTS[3], "xid=48")
        until("its record", lambda: record_of(env, self.serial))
        self.other.wait_for_device_taints({})
        self.other.stop_agents()
        self.other.delete_slices()
        swap = ("--gpu", SLOTS[3], "--with", SLOTS[1], "--on", self.other.host.root)
        assert gpuyard("simulate", "swap", real_node.host.root, *swap).returncode == 0
        self.other.start_agent()

        # The slice has never been changed, so it has had the taint from the start.
        (first,) = until("its slice", lambda: env.api.slices(self.other.name))
        assert first["metadata"]["generation"] == 1
        assert self.other.device_taints() == {GPU[1]: {UNHEALTHY: "Xid"}}
        (fault,) = self.other.wait_for_phases("Ready", "Failed")[1]["faults"]
        assert (fault["origin"], fault["action"]) == (f"{real_node.name}/{SLOTS[3]}", "Validate")
        real_node.wait_for_phases("Failed", "Failed", "Failed", "Ready")
        until_equal(lambda: record_of(env, self.serial)["status"]["location"]["node"], self.other.name)

    def test_a_card_with_an_earlier_incident_is_a_repeat_offender(self, env):
        env.controller.change_policy(health={"repeatOffenders": {"sameErrorIncidents": 2}})
        record = record_of(env, self.serial)
        (latest,) = record["status"]["incidents"]
        yesterday = rfc3339(time.time() - 86400)
        earlier = latest | {"id": "earlier", "start": yesterday, "end": yesterday, "workloads": []}
        path = GPU_HEALTH_RECORD.path(name=record["metadata"]["name"])
        env.api.patch(path, {"status": {"incidents": [earlier, latest]}})
        self.other.wait_for_device_taints({GPU[1]: {UNHEALTHY: "RepeatOffender"}})
        worst = suspects(env)["suspects"][0]
        assert (worst["serial"], worst["node"], worst["state"]) == (self.serial, self.other.name, "Failed")
        assert worst["reasons"][0] == "repeat offender: it has had 2 incidents with Xid 48 within 3 days"
        (reported,) = json.loads(env.controller.query_with_plugin("report", self.serial).stdout)[
            "healthRecords"
        ]
        assert reported["verdict"]["kind"] == "RepeatOffender"

    def test_a_person_clears_the_fault_and_the_verdict(self, env):
        cleared = json.loads(env.kubectl_gpu("clear-faults", self.serial, "-ojson").stdout)["cleared"]
        assert sorted(fault["kind"] for fault in cleared) == ["RepeatOffender", "Xid"]
        self.other.wait_for_device_taints({})
        assert "labels" not in record_of(env, self.serial)["metadata"]

    def test_a_validation_that_the_card_passes_ends_its_followed_fault(self, env):
        serial = self.other.serials()[0]
        self.other.host.fault(SLOTS[0], "xid=48")
        until("its record", lambda: record_of(env, serial))
        self.other.host.swap(SLOTS[0], SLOTS[1])
        (fault,) = self.other.wait_for_phases("Ready", "Failed")[1]["faults"]
        assert fault["origin"] == f"{self.other.name}/{SLOTS[0]}"
        passed = GpuValidation(SLOTS[1], StageResult.PASSED, "", faults=(fault["id"],))
        annotations = {VALIDATION_ANNOTATION: to_annotation(ValidationRecord(gpus=[passed]))}
        env.api.patch(self.other.path, {"metadata": {"annotations": annotations}})
        self.other.wait_for_device_taints({})

    def test_a_card_that_no_node_has_can_be_cleared(self, env, real_node):
        serial = real_node.serials()[0]
        real_node.host.replace_card(SLOTS[0])
        until("the slot's new card", lambda: record_of(env, serial)["status"]["location"]["replaced"])
        assert "cleared on the record" in env.kubectl_gpu("clear-faults", "--serial", serial).stdout
        assert record_of(env, serial)["status"]["faults"] == []
