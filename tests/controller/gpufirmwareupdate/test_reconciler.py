"""How a GPUFirmwareUpdate's fields reach its node and its Jobs."""

import asyncio
import json

from gpuyard.controller.gpufirmwareupdate.reconciler import GpuFirmwareUpdateReconciler
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.kube import kinds
from tests.controller.maintenance.fake_cluster import FakeContext, physical_gpu, sample


class Update:
    """An update of one node, whose content has passed its check."""

    def __init__(self, **fields):
        self.context = FakeContext()
        self.context.add_node()
        self.context.gpus = [physical_gpu("xe", vendor="intel")]
        item = sample("gpufirmwareupdates", pciDeviceID="0x2330", nodeSelector={}, **fields)
        self.context.api.add(kinds.GPU_FIRMWARE_UPDATE, item)
        self.reconciler = GpuFirmwareUpdateReconciler(self.context)
        asyncio.run(self.reconciler.reconcile())
        (job,) = self.context.api.of_kind(kinds.JOB)
        self.preflight_pod = job["spec"]["template"]["spec"]
        job["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
        asyncio.run(self.reconciler.reconcile())
        (self.rollout,) = asyncio.run(self.reconciler.rollouts(FleetSnapshot.from_cache(self.context)))

    def flash_pod(self):
        asyncio.run(self.rollout.action("node", None))
        return self.context.api.created[-1]["spec"]["template"]["spec"]


def test_the_amc_credentials_reach_the_flash_only_by_reference():
    (updater,) = Update(amcCredentialsSecret="amc").flash_pod()["containers"]
    assert updater["env"] == [
        {"name": "AMC_USERNAME", "valueFrom": {"secretKeyRef": {"name": "amc", "key": "username"}}},
        {"name": "AMC_PASSWORD", "valueFrom": {"secretKeyRef": {"name": "amc", "key": "password"}}},
    ]


def test_the_log_of_a_flash_that_has_credentials_is_not_its_termination_message():
    (updater,) = Update(amcCredentialsSecret="amc").flash_pod()["containers"]
    assert updater["terminationMessagePolicy"] == "File"


def test_the_check_of_the_content_gets_neither_credentials_nor_privileges():
    preflight = json.dumps(Update(amcCredentialsSecret="amc").preflight_pod)
    assert "secretKeyRef" not in preflight
    assert '"privileged"' not in preflight


def test_both_jobs_have_the_pull_secret():
    update = Update(imagePullSecret="registry")
    assert update.preflight_pod["imagePullSecrets"] == [{"name": "registry"}]
    assert update.flash_pod()["imagePullSecrets"] == [{"name": "registry"}]


def test_a_node_has_the_update_taint_beside_its_cordon():
    update = Update(updateTaint="example.com/flashing")
    asyncio.run(update.reconciler.maintenance.reconcile())
    taint = {"key": "example.com/flashing", "effect": "NoSchedule"}
    assert update.context.node()["spec"] == {"unschedulable": True, "taints": [taint]}


def test_the_drain_has_the_updates_timeout():
    assert Update(drainTimeoutSeconds=7).rollout.strategy.gpu_drain.timeout_seconds == 7
