"""MIG instances are created for claims, and destroyed when the claims end."""

import signal
from concurrent.futures import ThreadPoolExecutor

from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.manifests import mig_request
from e2e.sandbox.names import GPU, SLOTS, mig_device
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.simulator.partitions import read_mig, write_mig

FLAG = "--mig-on-demand"
SMALL = mig_device("1g10gb-19-0-0")
LARGE = mig_device("3g40gb-9-0-3")


class PartitionsExcludeTheirGpuSteps(Scenario):
    def test_the_whole_gpu_is_not_allocated_while_a_partition_is(self, env, real_node):
        env.controller.start_with_policy()
        real_node.simulate("h100")
        if self.gates == "off":
            env.put_layout({"migProfiles": {"1g.10gb": 1, "4g.40gb": 1}})
        real_node.start_agent(FLAG)
        real_node.run_pod("small", mig_request("1g.10gb"))
        real_node.create_pod("whole")
        real_node.run_pod("large", mig_request("4g.40gb"))  # The small one has left it room.
        real_node.wait_unschedulable("whole")
        self.made = read_mig(real_node.host.root, SLOTS[0])

    def test_a_damaged_checkpoint_frees_no_partition(self, real_node):
        real_node.agent.process.stop(signal.SIGKILL)
        real_node.checkpoint.write_text('{"vers')
        real_node.start_agent(FLAG)
        real_node.wait_for_event("CheckpointRebuilt")
        intruder = real_node.allocate(
            "intruder",
            mig_device("2g20gb-14-0-1") if self.gates == "on" else real_node.allocated_devices("large")[0],
        )
        assert "still held" in real_node.prepare(intruder).error
        assert read_mig(real_node.host.root, SLOTS[0]) == self.made
        assert len(real_node.prepared_claims()) == 2
        real_node.api.delete(f"{claims('default')}/intruder")

    def test_the_partitions_come_back_after_a_reboot(self, real_node):
        real_node.agent.process.stop(signal.SIGKILL)
        real_node.sandbox.reboot_with_kubelet_stopped()
        real_node.host.reboot()
        real_node.launch_agent(FLAG)
        real_node.sandbox.start_kubelet()
        for name in ("small", "large"):
            real_node.wait_running(name, restarts=1)
            assert len(real_node.shell(name, "ls /dev/nvidia-caps").split()) == 2
        assert real_node.mig_instances() == [(5, 0), (19, 6)]

    def test_the_whole_gpu_is_free_after_a_force_delete(self, real_node):
        real_node.api.delete(f"{pods('default')}/small", gracePeriodSeconds="0")
        real_node.delete_pod("large")
        if self.gates == "on":
            real_node.wait_running_with_retries("whole")
            assert real_node.mig_instances() == []
            assert real_node.gpu_device_nodes("whole") == ["nvidia0"]


class TestPartitionsExcludeTheirGpuWithGatesOn(PartitionsExcludeTheirGpuSteps):
    gates = "on"


class TestPartitionsExcludeTheirGpuWithGatesOff(PartitionsExcludeTheirGpuSteps):
    gates = "off"


class TestHalfMadePartition(Scenario):
    def test_unprepare_clears_it(self, env):
        self.node = env.add_node("h100")
        self.node.start_agent(FLAG)
        self.small = self.node.allocate("small", SMALL)
        self.large = self.node.allocate("large", LARGE)
        self.node.set_nvml(0, nvmlGpuInstanceCreateComputeInstance=23)
        assert "Insufficient Resources" in self.node.prepare(self.small).error
        assert self.node.mig_instances() == [(19, 0)]
        self.node.unprepare(self.small)
        assert self.node.mig_instances() == []

    def test_a_repeated_prepare_finishes_it(self):
        self.node.set_nvml(0, nvmlGpuInstanceCreateComputeInstance="hang")
        with ThreadPoolExecutor() as pool:
            pool.submit(self.node.prepare, self.small)
            until("the GPU instance", self.node.mig_instances)
            self.node.agent.process.stop(signal.SIGKILL)
        self.node.unset_nvml(0, "nvmlGpuInstanceCreateComputeInstance")
        self.node.start_agent(FLAG)
        assert "/dev/nvidia-caps/nvidia-cap13" in self.node.granted_device_nodes(
            self.node.prepare(self.small)
        )
        until_equal(lambda: (self.node.mig_instances(), len(self.node.devices())), ([(19, 0)], 26))

    def test_a_busy_partition_is_destroyed_later(self):
        self.node.set_nvml(0, **{"busy.0": 1})
        self.node.unprepare(self.small)
        assert "cannot be undone" in self.node.prepare(self.large).error
        assert "cannot be undone" in self.node.prepare(self.node.allocate("same", SMALL)).error
        assert SMALL in self.node.wait_for_event("GPUCleanupFailed")
        self.node.unset_nvml(0, "busy.0")
        until("it to go", lambda: not self.node.mig_instances())


class LargeNodeSteps(Scenario):
    def test_it_is_published_in_one_generation(self, env):
        self.node = env.add_node("l4,h100:16,a100")
        write_mig(self.node.host.root, SLOTS[1], [(0, 0, [7])])
        self.node.start_agent(FLAG)
        count = 3 + 15 * (26 if self.gates == "on" else 1)
        until("every device", lambda: len(self.node.devices()) == count)
        self.specs = [item["spec"] for item in self.node.api.slices(self.node.name)]
        assert {(s["pool"]["generation"], s["pool"]["resourceSliceCount"]) for s in self.specs} == {
            (1, len(self.specs))
        }

    def test_counters_are_only_where_they_apply(self):
        assert not any(
            "consumesCounters" in self.node.devices()[name]
            for name in (GPU[0], mig_device("7g80gb-0-0-7", 1))
        )
        if self.gates == "off":
            assert "DRAPartitionableDevices" in self.node.wait_for_event("SharedCountersUnavailable")
        else:
            assert not self.node.prepare(self.node.allocate("one", mig_device("1g10gb-19-0-0", 2))).error
            until("the agent to have seen it", lambda: "'inUse': True" in str(self.node.physical_gpus()))
            assert [item["spec"] for item in self.node.api.slices(self.node.name)] == self.specs


class TestLargeNodeWithGatesOn(LargeNodeSteps):
    gates = "on"


class TestLargeNodeWithGatesOff(LargeNodeSteps):
    gates = "off"
