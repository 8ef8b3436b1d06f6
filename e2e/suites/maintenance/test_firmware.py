"""A GPUFirmwareUpdate, from the check of its content to the removal of its Jobs."""

import json

import pytest

from e2e.sandbox.kubeapi import FIRMWARE, POLICIES, Refused, pods
from e2e.sandbox.manifests import request
from e2e.sandbox.names import INTEL
from e2e.sandbox.waiting import until
from e2e.suites.maintenance import images
from e2e.suites.maintenance.node_pods import add_gpu_node, start_controller
from e2e.suites.scenario import Scenario

UPDATE = f"{FIRMWARE}/flex"
PASSWORD = "made-up-for-this-test"


def put(env, **spec):
    env.put_resource(FIRMWARE, "GPUFirmwareUpdate", "flex", spec)


def content(image, checksum):
    return {"containerImage": image, "files": [{"type": "GFX", "filename": "gfx.bin", "checksum": checksum}]}


def is_flashed(node):
    return images.FIRMWARE in str(node.physical_gpus())


class TestFirmwareUpdate(Scenario):
    def test_an_image_must_be_pinned_by_digest(self, env, shared_kubelets):
        (self.image,) = {images.load_firmware(node) for node in shared_kubelets}
        start_controller(env)
        self.first = add_gpu_node(env, shared_kubelets[0], "flex170,l4")
        self.second = add_gpu_node(env, shared_kubelets[1], "flex170")
        other = env.add_node("b60")
        other.launch_agent()
        other.wait_for_phases("Ready")
        self.second.wait_for_phases("Ready")
        self.first.create_pod("nvidia")
        self.second.create_pod("transcode", request(INTEL))
        self.first.wait_running("nvidia")
        self.second.wait_running("transcode")

        self.spec = {"updateMethod": "canary", "updaterImage": images.XPU_SMI.name, "pciDeviceID": "0x56c0"}
        with pytest.raises(Refused, match="must be pinned by digest"):
            put(env, **self.spec, content=content("vendor.test/firmware:1", images.CHECKSUM))

    def test_a_wrong_checksum_touches_no_node(self, env):
        put(env, **self.spec, holdAfterCanary=True, content=content(self.image, "sha256:" + "0" * 64))
        (message,) = env.wait_for_status(UPDATE, lambda status: status["state"] == "error")["messages"]
        assert "no node was touched" in message
        assert f"has the checksum {images.CHECKSUM}" in message
        assert self.first.events("GPUMaintenanceStarted") == []

    def test_it_pauses_after_its_canary(self, env):
        self.budget = env.block_eviction("transcode")
        put(env, content=content(self.image, images.CHECKSUM))
        status = env.wait_for_status(UPDATE, lambda status: status["state"] == "canary_done")
        assert status["nodeInfos"]["allNodes"] == ["node-0", "node-1"]
        until("the canary to report the new firmware", lambda: is_flashed(self.first))
        assert not is_flashed(self.second)
        assert self.first.is_in_service()
        assert env.live_pods() == ["nvidia", "transcode"]
        self.first.wait_for_condition("GPUValidated", "Skipped", "intel device-query passed")

    def test_its_device_id_cannot_change(self, env):
        with pytest.raises(Refused, match="pciDeviceID cannot change"):
            put(env, pciDeviceID="0xe211")

    def test_a_pod_that_nothing_would_replace_blocks_it(self, env):
        put(env, holdAfterCanary=False)
        blocker = "node-1: default/transcode: no controller would replace it, and podDeletion.force is off"
        env.wait_for_status(UPDATE, lambda status: status["messages"] == [blocker])
        env.controller.wait_for_condition("MaintenanceReady", "Blocked", blocker)
        assert "default/transcode" in self.second.wait_for_event("GPUEvictionBlocked")
        assert self.second.is_in_service()

    def test_a_disruption_budget_holds_it_up(self, env):
        put(env, podDeletion={"force": True})
        env.wait_for_status(UPDATE, lambda status: "keep-transcode" in str(status["messages"]))
        assert self.second.is_cordoned()
        assert self.second.taint_keys() == ["gpufirmware-update"]

    def test_it_completes_without_evicting_another_vendors_pod(self, env):
        env.api.delete(self.budget)
        status = env.wait_for_status(UPDATE, lambda status: status["state"] == "completed")
        assert status["nodeInfos"]["completedNodes"] == ["node-0", "node-1"]
        until("the second node to report the new firmware", lambda: is_flashed(self.second))
        assert self.second.is_in_service()
        assert env.live_pods() == ["nvidia"]

    def test_the_amc_credentials_reach_the_flash_but_no_status(self, env):
        env.add_object(
            "/api/v1/namespaces/gpuyard/secrets",
            "amc",
            stringData={"username": "admin", "password": PASSWORD},
        )
        files = [{"type": "AMC", "filename": "gfx.bin"}]
        put(env, amcCredentialsSecret="amc", content={"files": files})
        status = env.wait_for_status(UPDATE, lambda status: status["state"] == "error")
        # The stand-in for update.sh prints the credentials, and exits with the length of the password.
        assert f"updater exited with {len(PASSWORD)}" in status["messages"][0]
        assert "firmware/flex has failed" in self.first.wait_for_event("GPUMaintenanceFailed")
        for path in (UPDATE, self.first.path, POLICIES, "/api/v1/events", pods("gpuyard")):
            assert PASSWORD not in json.dumps(env.api.get(path))
        assert PASSWORD not in json.dumps(env.controller.daemon.logs())

    def test_its_jobs_go_with_it(self, env):
        env.api.delete(UPDATE)
        until("its Jobs to go", lambda: not env.names("/apis/batch/v1/namespaces/gpuyard/jobs"))
