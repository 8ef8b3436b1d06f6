"""GPUs are bound to VFIO for claims, and returned to their drivers."""

import signal

import pytest

from e2e.sandbox.manifests import from_claim, request
from e2e.sandbox.names import FLEX, GPU, INTEL, SLOTS
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from gpuyard.simulator.machine import SimulatedDevice
from gpuyard.simulator.nvidia import persistence
from tests.support.claim_configs import nvidia_config

FLAG = "--manage-binding"
VFIO = [f"{name}-vfio" for name in GPU]
GROUP = 0x1800


class TestRebindingForAClaim(Scenario):
    def test_each_gpu_is_also_advertised_for_vfio(self, env):
        self.node = env.add_node("h100:2")
        self.node.start_agent(FLAG, "--driver-timeout=4")
        self.node.wait_for_devices([*GPU[:2], *VFIO[:2]])
        assert self.node.devices()[VFIO[0]]["capacity"] == {"addressableMemory": {"value": "256Gi"}}
        self.claim = self.node.allocate("vm", VFIO[0])

    def test_a_gpu_that_is_open_is_not_rebound(self):
        with self.node.host.change() as machine:
            if not why_no_namespaces():  # The agent needs one to reach the daemon.
                persistence.start_daemon(machine)
            machine.cards[0].open_in.append("python3")
        assert "is open in 'python3' (PID" in self.node.prepare(self.claim).error
        assert set(self.node.host.machine.cards[0].open_in) == set(machine.cards[0].open_in)

    def test_a_gpu_that_shares_its_iommu_group_is_not_rebound(self):
        with self.node.host.change() as machine:
            machine.cards[0].open_in.remove("python3")
            machine.cards.append(
                SimulatedDevice(
                    "0000:18:00.1", 0x10DE, 0x22BA, 0x0403, "snd", iommu_group=GROUP, takes=["snd"]
                )
            )
        assert "0000:18:00.1 shares the IOMMU group" in self.node.prepare(self.claim).error
        until("it to be withdrawn", lambda: VFIO[0] not in self.node.devices())

    def test_a_failed_bind_returns_the_gpu_to_its_driver(self):
        self.node.set_card(2, driver="vfio-pci")
        self.node.set_card(0, takes=["nvidia"])
        assert "did not bind 0000:18:00.0; it is now bound to nvidia" in self.node.prepare(self.claim).error

    def test_a_rebound_gpu_goes_to_no_container(self):
        self.node.set_card(0, takes=["nvidia", "vfio-pci"])
        until("a retry to work, as the kubelet's would", lambda: not self.node.prepare(self.claim).error)
        assert self.node.granted_device_nodes(self.node.prepare(self.claim)) == {f"/dev/vfio/{GROUP}"}
        self.node.wait_for_devices([VFIO[0], GPU[1], VFIO[1]])
        assert "is still held" in self.node.prepare(self.node.allocate("container", GPU[0])).error
        assert not self.node.prepare(self.node.allocate("neighbour", GPU[1])).error

    def test_the_gpu_comes_back_after_a_crash(self):
        self.node.agent.process.stop(signal.SIGKILL)
        self.node.set_card(0, driver=None)  # As if it had died between the two writes.
        self.node.start_agent(FLAG)
        self.node.unprepare(self.claim)
        assert self.node.kernel_drivers()[:2] == ["nvidia", "nvidia"]
        self.node.wait_for_devices([*GPU[:2], *VFIO[:2]])

    def test_a_claim_can_ask_for_iommufd(self):
        modern = nvidia_config(
            "VfioDeviceConfig", iommu={"backendPolicy": "PreferIommuFD", "enableAPIDevice": True}
        )
        answer = self.node.prepare(self.node.allocate("modern", VFIO[0], config=from_claim(modern)))
        assert self.node.granted_device_nodes(answer) == {f"/dev/vfio/devices/vfio{GROUP}", "/dev/iommu"}
        assert self.node.events("GPUNoDriver")[1:] == []


@pytest.mark.parametrize("gates", ["on", "off"], indirect=True)
def test_a_gpu_goes_to_a_container_or_a_virtual_machine_but_never_both(env, real_node, gates):
    env.controller.start_with_policy()
    env.controller.change_policy(dra={"manageBinding": True})
    real_node.simulate("l4,b60", vfio_drivers=["vfio-pci", "xe-vfio-pci"])
    if gates == "off":
        env.put_layout({"vendor": "nvidia", "passthrough": True})
    real_node.start_agent(FLAG)
    real_node.run_pod("vm", request("vfio.gpu.nvidia.com"), request("gpu-vfio.intel.com", "intel"))
    assert real_node.kernel_drivers() == ["vfio-pci", "xe-vfio-pci"]
    assert real_node.gpu_device_nodes("vm") == []
    assert real_node.shell("vm", "ls /dev/vfio; ls /usr/bin 2>/dev/null; true").split() == [
        "6144",
        "6400",
        "devices",
        "vfio",
    ]
    real_node.wait_for_phases("Passthrough", "Passthrough")
    real_node.wait_for_management_states("Managed", "Managed")
    for name, device_class in (("cuda", "gpu.nvidia.com"), ("video", INTEL)):
        real_node.create_pod(name, request(device_class))
        real_node.wait_unschedulable(name)
    real_node.delete_pod("vm")
    real_node.wait_running("video")
    if gates == "on":
        real_node.wait_running("cuda")
    else:
        real_node.wait_for_devices([VFIO[0], "0000-19-00-0-0xe211"])
    assert real_node.kernel_drivers() == ["nvidia", "xe"]


class TestGpusLeftOnVfio(Scenario):
    def test_they_are_not_orphans_at_first(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("flex170:3,l4")
        for index in range(4):
            self.node.set_card(index, driver="vfio-pci", open_in=["qemu"] if index == 2 else [])
        env.put_layout({"vendor": "nvidia", "passthrough": True})
        self.node.start_agent()
        self.node.label_physical_gpu(1, {"gpuyard.dev/exclude": "true"})
        self.node.wait_for_management_states("Unknown", "Excluded", "Unknown", "Managed")
        self.node.wait_for_devices([FLEX[0], FLEX[2], VFIO[3]])

    def test_an_orphan_is_left_alone_by_default(self, env):
        env.controller.change_policy(dra={"orphanAfterSeconds": 1})
        self.node.wait_for_management_states("Orphaned", "Excluded", "Orphaned", "Managed")
        assert set(self.node.kernel_drivers()) == {"vfio-pci"}

    def test_only_an_unused_orphan_is_taken_back(self):
        self.node.restart_agent(FLAG)
        self.node.wait_for_management_states("Unclaimed", "Excluded", "Orphaned", "Managed")
        assert f"{SLOTS[2]} is open in 'qemu'" in self.node.wait_for_event("GPUCleanupFailed")
        assert self.node.kernel_drivers() == ["i915", "vfio-pci", "vfio-pci", "vfio-pci"]
