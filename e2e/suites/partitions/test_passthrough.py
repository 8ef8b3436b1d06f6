import signal

import pytest

from e2e.sandbox.names import FLEX, GPU, INTEL, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from e2e.suites.partitions.workshop import from_claim
from gpuyard.simulator.machine import SimulatedDevice
from gpuyard.simulator.nvidia import persistence
from tests.support.claim_configs import nvidia_config

FLAG = "--manage-binding"
VFIO = [f"{name}-vfio" for name in GPU]
GROUP = 0x1800


def test_a_gpu_is_rebound_for_a_claim_only_when_that_is_safe_and_always_comes_back(site):
    rig = site.node("h100:2")
    rig.start(FLAG, "--driver-timeout=4")
    rig.wait_for_offer([*GPU[:2], *VFIO[:2]])
    assert rig.devices()[VFIO[0]]["capacity"] == {"addressableMemory": {"value": "256Gi"}}
    claim = rig.allocate("vm", VFIO[0])

    with rig.host.change() as machine:
        if not why_no_namespaces():  # The agent needs one to reach the daemon.
            persistence.start_daemon(machine)
        machine.cards[0].open_in.append("python3")
    assert "is open in 'python3' (PID" in rig.prepare(claim).error
    assert set(rig.host.machine.cards[0].open_in) == set(machine.cards[0].open_in)
    with rig.host.change() as machine:
        machine.cards[0].open_in.remove("python3")
        machine.cards.append(
            SimulatedDevice("0000:18:00.1", 0x10DE, 0x22BA, 0x0403, "snd", iommu_group=GROUP, takes=["snd"])
        )
    assert "0000:18:00.1 shares the IOMMU group" in rig.prepare(claim).error
    until("it to be withdrawn", lambda: VFIO[0] not in rig.devices())
    rig.set_card(2, driver="vfio-pci")
    rig.set_card(0, takes=["nvidia"])
    assert "did not bind 0000:18:00.0; it is now bound to nvidia" in rig.prepare(claim).error

    rig.set_card(0, takes=["nvidia", "vfio-pci"])
    until("a retry to work, as the kubelet's would", lambda: not rig.prepare(claim).error)
    assert rig.granted(rig.prepare(claim)) == {f"/dev/vfio/{GROUP}"}
    rig.wait_for_offer([VFIO[0], GPU[1], VFIO[1]])
    assert "is still held" in rig.prepare(rig.allocate("container", GPU[0])).error
    assert not rig.prepare(rig.allocate("neighbour", GPU[1])).error
    rig.agent.process.stop(signal.SIGKILL)
    rig.set_card(0, driver=None)  # As if it had died between the two writes.
    rig.start(FLAG)
    rig.unprepare(claim)
    assert rig.drivers()[:2] == ["nvidia", "nvidia"]
    rig.wait_for_offer([*GPU[:2], *VFIO[:2]])

    modern = nvidia_config(
        "VfioDeviceConfig", iommu={"backendPolicy": "PreferIommuFD", "enableAPIDevice": True}
    )
    answer = rig.prepare(rig.allocate("modern", VFIO[0], config=from_claim(modern)))
    assert rig.granted(answer) == {f"/dev/vfio/devices/vfio{GROUP}", "/dev/iommu"}
    assert rig.events("GPUNoDriver")[1:] == []


@pytest.mark.parametrize("gates", ["on", "off"])
def test_a_gpu_goes_to_a_container_or_a_virtual_machine_and_never_both(site, real, gates):
    site.open()
    site.change(dra={"manageBinding": True})
    real.simulate("l4,b60", vfio_drivers=["vfio-pci", "xe-vfio-pci"])
    if gates == "off":
        site.layout({"vendor": "nvidia", "passthrough": True})
    real.start(FLAG)
    real.run_pod("vm", request("vfio.gpu.nvidia.com"), request("gpu-vfio.intel.com", "intel"))
    assert (real.drivers(), real.gpu_nodes("vm")) == (["vfio-pci", "xe-vfio-pci"], [])
    assert real.shell("vm", "ls /dev/vfio; ls /usr/bin 2>/dev/null; true").split() == [
        "6144",
        "6400",
        "devices",
        "vfio",
    ]
    site.wait_for_phases(real, "Passthrough", "Passthrough")
    site.wait_for_phases(real, "Managed", "Managed", key="managementState")
    for name, device_class in (("cuda", "gpu.nvidia.com"), ("video", INTEL)):
        real.create_pod(name, request(device_class))
        real.wait_unschedulable(name)
    real.delete_pod("vm")
    real.wait_running("video")
    if gates == "on":
        real.wait_running("cuda")
    else:
        real.wait_for_offer([VFIO[0], "0000-19-00-0-0xe211"])
    assert real.drivers() == ["nvidia", "xe"]


def test_only_an_orphan_is_taken_back_and_only_where_the_policy_allows_it(site):
    site.open()
    rig = site.node("flex170:3,l4")
    for index in range(4):
        rig.set_card(index, driver="vfio-pci", open_in=["qemu"] * (index == 2))
    site.layout({"vendor": "nvidia", "passthrough": True})
    rig.start()
    rig.label_gpu(1, {"gpuyard.dev/exclude": "true"})
    site.wait_for_phases(rig, "Unknown", "Excluded", "Unknown", "Managed", key="managementState")
    rig.wait_for_offer([FLEX[0], FLEX[2], VFIO[3]])
    site.change(dra={"orphanAfterSeconds": 1})
    site.wait_for_phases(rig, "Orphaned", "Excluded", "Orphaned", "Managed", key="managementState")
    assert set(rig.drivers()) == {"vfio-pci"}
    rig.restart(FLAG)
    site.wait_for_phases(rig, "Unclaimed", "Excluded", "Orphaned", "Managed", key="managementState")
    assert f"{SLOTS[2]} is open in 'qemu'" in rig.wait_for_event("GPUCleanupFailed")
    assert rig.drivers() == ["i915", "vfio-pci", "vfio-pci", "vfio-pci"]
