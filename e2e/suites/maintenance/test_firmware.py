"""GPUFirmwareUpdates."""

import pytest

from e2e.sandbox.kubeapi import FIRMWARE, Refused
from e2e.sandbox.names import INTEL
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.maintenance import images

UPDATE = f"{FIRMWARE}/flex"


def put(site, **spec):
    site.put(FIRMWARE, "GPUFirmwareUpdate", "flex", spec)


def content(image, checksum):
    return {"containerImage": image, "files": [{"type": "GFX", "filename": "gfx.bin", "checksum": checksum}]}


def is_flashed(site, rig):
    return images.FIRMWARE in str(site.physical(rig))


def test_an_update_is_checked_first_holds_after_its_canary_and_runs_through(site, kubelet_nodes):
    (image,) = {images.load_firmware(node) for node in kubelet_nodes}
    site.begin()
    first, second = site.real(kubelet_nodes[0], "flex170,l4"), site.real(kubelet_nodes[1], "flex170")
    other = site.node("b60")
    other.launch()
    site.wait_for_phases(other, "Ready")
    site.wait_for_phases(second, "Ready")
    first.create_pod("nvidia")
    second.create_pod("transcode", request(INTEL))
    first.wait_running("nvidia")
    second.wait_running("transcode")

    spec = {"updateMethod": "canary", "updaterImage": images.XPU_SMI.name, "pciDeviceID": "0x56c0"}
    with pytest.raises(Refused, match="must be pinned by digest"):
        put(site, **spec, content=content("vendor.test/firmware:1", images.CHECKSUM))
    put(site, **spec, holdAfterCanary=True, content=content(image, "sha256:" + "0" * 64))
    (message,) = site.wait_for_status(UPDATE, lambda status: status["state"] == "error")["messages"]
    assert ("no node was touched" in message, f"has the checksum {images.CHECKSUM}" in message) == (
        True,
        True,
    )
    assert first.events("GPUMaintenanceStarted") == []

    budget = site.guard("transcode")
    put(site, content=content(image, images.CHECKSUM))
    status = site.wait_for_status(UPDATE, lambda status: status["state"] == "canary_done")
    assert status["nodeInfos"]["allNodes"] == ["node-0", "node-1"]
    until_equal(lambda: (is_flashed(site, first), is_flashed(site, second)), (True, False))
    assert (site.marks(first), site.living()) == ((False, []), ["nvidia", "transcode"])
    site.wait_for_condition(first, "GPUValidated", "Skipped", "intel device-query passed")
    with pytest.raises(Refused, match="pciDeviceID cannot change"):
        put(site, pciDeviceID="0xe211")

    put(site, holdAfterCanary=False)
    blocker = "node-1: default/transcode: no controller would replace it, and podDeletion.force is off"
    site.wait_for_status(UPDATE, lambda status: status["messages"] == [blocker])
    site.wait_for("MaintenanceReady", "Blocked", blocker)
    assert "default/transcode" in second.wait_for_event("GPUEvictionBlocked")
    assert site.marks(second) == (False, [])

    put(site, podDeletion={"force": True})
    site.wait_for_status(UPDATE, lambda status: "keep-transcode" in str(status["messages"]))
    assert site.marks(second) == (True, ["gpufirmware-update"])
    site.api.delete(budget)
    status = site.wait_for_status(UPDATE, lambda status: status["state"] == "completed")
    assert status["nodeInfos"]["completedNodes"] == ["node-0", "node-1"]
    until_equal(
        lambda: (is_flashed(site, second), site.marks(second), site.living()), (True, (False, []), ["nvidia"])
    )

    site.api.delete(UPDATE)
    until("its Jobs to go", lambda: not site.names("/apis/batch/v1/namespaces/gpuyard/jobs"))
