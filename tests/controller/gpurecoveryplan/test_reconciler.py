"""How a GPURecoveryPlan's fields reach the drain and the Jobs."""

import asyncio

import pytest

from gpuyard.controller.gpurecoveryplan.reconciler import GpuRecoveryPlanReconciler
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.kube import kinds
from tests.controller.maintenance.fake_cluster import OWNED, FakeContext, physical_gpu, pod, sample

FIRMWARE = {"file": "fdo.bin", "source": {"containerSource": {"name": "vendor.test/firmware:1"}}}


class Plan:
    """A plan that approves every event, for an Intel GPU with one fault."""

    def __init__(self, fault="Wedged", gpu_pods=(), **fields):
        self.context = FakeContext()
        self.api = self.context.api
        self.context.add_node()
        self.context.gpus = [physical_gpu("xe", faults=[fault], vendor="intel")]
        self.context.add_gpu_pods(*gpu_pods)
        spec = {
            "deviceId": "0x2330",
            "defaultResetType": "sbr",
            "xpuSmi": {"image": "vendor.test/xpu-smi:1"},
            "skipImageVerification": True,
            "approvals": [{"selector": {}, "persistent": True}],
        }
        self.api.add(kinds.GPU_RECOVERY_PLAN, sample("gpurecoveryplans") | {"spec": spec | fields})
        self.reconciler = GpuRecoveryPlanReconciler(self.context)
        for _ in range(3):  # The approval gets its ID, the event its approval, and the images their check.
            asyncio.run(self.reconciler.reconcile())

    @property
    def event(self):
        (item,) = self.api.of_kind(kinds.GPU_RECOVERY_PLAN)
        (event,) = item["status"]["events"]
        return event

    def start_maintenance(self):
        asyncio.run(self.reconciler.maintenance.reconcile())
        asyncio.run(self.reconciler.reconcile())

    def recovery_job(self):
        (rollout,) = asyncio.run(self.reconciler.rollouts(FleetSnapshot.from_cache(self.context)))
        asyncio.run(rollout.action("node", None))
        (job,) = self.api.of_kind(kinds.JOB)
        return job["spec"]


def test_the_pods_of_namespaces_to_skip_are_waited_for_while_the_others_are_evicted():
    pods = [pod("train", **OWNED), pod("scraper", namespace="monitoring")]
    plan = Plan(gpu_pods=pods, drain={"namespacesToSkip": ["monitoring"]})
    plan.start_maintenance()
    assert plan.api.evicted == ["train"]
    assert plan.event["state"] == "draining"
    assert "monitoring/scraper: it is waited for, and not evicted" in plan.event["stateMessage"]
    assert plan.event["podsBlockingDrain"] == ["default/train", "monitoring/scraper"]


@pytest.mark.parametrize(
    ("fault", "fields"), [("Wedged", {"drain": {"enable": False}}), ("Survivability", {"firmware": FIRMWARE})]
)
def test_neither_a_plan_whose_drain_is_off_nor_a_reflash_evicts_a_pod(fault, fields):
    plan = Plan(fault, [pod("train", **OWNED)], **fields)
    plan.start_maintenance()
    assert plan.event["state"] == "draining"
    assert plan.api.evicted == []


def test_no_node_is_cordoned_while_the_images_are_tried():
    plan = Plan(skipImageVerification=False)
    plan.start_maintenance()
    assert plan.event["stateMessage"].startswith("trying the images")
    assert not plan.context.node()["spec"]


def test_an_approval_of_another_event_starts_nothing():
    assert Plan(approvals=[{"eventId": "evt-other"}]).event["state"] == "waiting-approval"


def test_an_override_chooses_the_command():
    event_id = Plan(approvals=[]).event["id"]
    plan = Plan(approvals=[{"eventId": event_id, "override": {"recoveryType": "slot"}}])
    assert plan.event["recoveryType"] == {"type": "slot", "suggestedType": "sbr"}
    assert "--coldreset" in plan.recovery_job()["template"]["spec"]["containers"][0]["command"]


def test_an_override_cannot_choose_another_vendors_reset():
    event = Plan(approvals=[{"selector": {}, "override": {"recoveryType": "nvidia"}}]).event
    assert event["state"] == "waiting-approval"
    assert "another vendor's GPUs" in event["stateMessage"]


def test_a_reflash_cannot_use_a_volume_source():
    firmware = {"file": "fdo.bin", "source": {"volumeSource": {"name": "firmware"}}}
    assert Plan("Survivability", firmware=firmware).event["state"] == "missing-firmware"


def test_a_reflash_copies_its_file_from_the_container_source():
    pod_spec = Plan("Survivability", firmware=FIRMWARE).recovery_job()["template"]["spec"]
    assert pod_spec["initContainers"][0]["image"] == "vendor.test/firmware:1"
    assert pod_spec["containers"][0]["command"][-1] == "/update/fdo.bin"


@pytest.mark.parametrize(("fault", "seconds"), [("Wedged", 11), ("Survivability", 22)])
def test_each_type_of_job_has_its_own_timeout(fault, seconds):
    plan = Plan(fault, firmware=FIRMWARE, timeouts={"resetSeconds": 11, "reflashSeconds": 22})
    assert plan.recovery_job()["activeDeadlineSeconds"] == seconds


def test_the_job_has_the_plans_pull_policy():
    job = Plan(xpuSmi={"image": "vendor.test/xpu-smi:1", "pullPolicy": "Always"}).recovery_job()
    assert job["template"]["spec"]["containers"][0]["imagePullPolicy"] == "Always"
