"""GPUPartitionLayouts and the `mig.config` label partition GPUs without disturbing a pod."""

import json
import signal

import pytest

from e2e.sandbox.kubeapi import LAYOUTS, Refused
from e2e.sandbox.manifests import mig_request
from e2e.sandbox.names import FLEX, GPU, I915, INTEL, NVIDIA_GPU, SLOTS, mig_device
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.simulator.partitions import read_mig, write_mig
from tests.support.plugin_configs import CONFIG_LABEL, plugin_config

both_ways = pytest.mark.parametrize("gates", ["on", "off"], indirect=True)


class LayoutAroundABusyPartitionSteps(Scenario):
    def test_partitions_made_by_hand_are_served(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("a100:2")
        write_mig(self.node.host.root, SLOTS[0], [(19, 2, [1]), (9, 4, [3])])
        self.node.start_agent("--mig-on-demand")
        self.busy = mig_device("1g5gb-19-2-2")
        self.node.wait_for_devices([self.busy, mig_device("3g20gb-9-4-7"), GPU[1]])
        self.claim = self.node.allocate("busy", self.busy)
        self.uuid = self.node.device_uuids()[self.busy]
        assert {
            "/dev/nvidia0",
            "/dev/nvidia-caps/nvidia-cap12",
            "/dev/nvidia-caps/nvidia-cap13",
        } <= self.node.granted_device_nodes(self.node.prepare(self.claim))
        self.other = self.node.devices()[GPU[1]]

    def test_only_the_difference_is_applied(self, env):
        env.put_layout({"indexes": [0], "migProfiles": {"1g.5gb": 7}})
        assert env.wait_for_reason("Settled")["gpus"] == [
            {"node": self.node.name, "slot": SLOTS[0], "step": "Settled"}
        ]
        self.node.wait_for_devices([*(mig_device(f"1g5gb-19-{n}-{n}") for n in range(7)), GPU[1]])
        assert self.node.device_uuids()[self.busy] == self.uuid
        assert self.node.devices()[GPU[1]] == self.other

    def test_an_impossible_layout_changes_nothing(self, env):
        self.before = read_mig(self.node.host.root, SLOTS[0]), self.node.device_uuids()
        env.put_layout({"indexes": [0], "migProfiles": {"4g.20gb": 1, "3g.20gb": 1, "1g.5gb": 1}})
        env.wait_for_reason("Impossible", "do not fit")
        assert (read_mig(self.node.host.root, SLOTS[0]), self.node.device_uuids()) == self.before

    def test_a_busy_partition_is_never_destroyed(self, env):
        env.put_layout({"indexes": [0], "migProfiles": {"7g.40gb": 1}})
        env.wait_for_reason("Blocked", "in use: 1g.5gb at slice 2")
        asked = "partition", "plan", self.node.name, "--gpus=0"
        (plan,) = json.loads(env.kubectl_gpu(*asked, "--layout=4g.20gb=1,1g.5gb=2", "-o", "json").stdout)[
            "gpus"
        ]
        assert [len(plan[verb]) for verb in ("keep", "create", "destroy", "blocked")] == [2, 1, 4, 1]
        assert "do not fit" in env.kubectl_gpu(*asked, "--layout=7g.40gb=2", code=3).stdout
        assert read_mig(self.node.host.root, SLOTS[0]) == self.before[0]

    def test_the_layout_is_applied_once_the_partition_is_free(self, env):
        self.node.unprepare(self.claim)
        self.node.wait_for_devices([mig_device("7g40gb-0-0-7"), GPU[1]])


class TestLayoutAroundABusyPartitionWithGatesOn(LayoutAroundABusyPartitionSteps):
    gates = "on"


class TestLayoutAroundABusyPartitionWithGatesOff(LayoutAroundABusyPartitionSteps):
    gates = "off"


class LayoutDespiteFailuresSteps(Scenario):
    def test_a_busy_driver_is_reported(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("h100")
        write_mig(self.node.host.root, SLOTS[0], [(0, 0, [7])])
        self.node.set_nvml(0, **{"busy.0": 1, "nvmlGpuInstanceCreateComputeInstance": 23})
        env.put_layout({"migProfiles": {"3g.40gb": 2}})
        self.node.start_agent()
        env.wait_for_reason("Failing", "In use")

    def test_a_half_made_partition_is_not_advertised(self, env):
        env.controller.daemon.process.stop(signal.SIGKILL)
        self.node.restart_agent()
        env.controller.start()
        self.node.unset_nvml(0, "busy.0")
        env.wait_for_reason("Failing", "Insufficient Resources")
        until_equal(lambda: (len(self.node.mig_instances()), self.node.devices()), (1, {}))

    def test_the_layout_settles_once_the_driver_allows_it(self, env):
        self.node.agent.process.stop(signal.SIGKILL)
        self.node.set_nvml(0, nvmlGpuInstanceCreateComputeInstance=0)
        self.node.start_agent()
        env.wait_for_reason("Settled")

    def test_the_partitions_come_back_after_a_reboot(self, env):
        self.node.agent.process.stop(signal.SIGKILL)
        self.node.host.reboot()
        assert self.node.mig_instances() == []
        self.node.start_agent()
        until("the partitions", lambda: self.node.mig_instances() == [(9, 0), (9, 4)])


class TestLayoutDespiteFailuresWithGatesOn(LayoutDespiteFailuresSteps):
    gates = "on"


class TestLayoutDespiteFailuresWithGatesOff(LayoutDespiteFailuresSteps):
    gates = "off"


class PendingMigModeSteps(Scenario):
    def test_existing_compute_instances_are_advertised_as_they_are(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("h100,a100")
        write_mig(self.node.host.root, SLOTS[0], [(9, 0, [1, 2]), (19, 6, [])])
        self.before = read_mig(self.node.host.root, SLOTS[0])
        self.node.set_card(1, faults=["stubborn"])  # As in a virtual machine, only a reboot changes its mode.
        env.put_layout({"indexes": [1], "migProfiles": {"7g.40gb": 1}})
        self.node.start_agent("--mig-on-demand")
        env.wait_for_reason("ModeChangePending", "reboot needed")
        self.node.wait_for_devices([mig_device("3g40gb-9-0-3-c0"), mig_device("3g40gb-9-0-3-c1")])
        assert sorted(d["attributes"]["profile"]["string"] for d in self.node.devices().values()) == [
            "1c.3g.40gb",
            "2c.3g.40gb",
        ]

    def test_a_restart_does_not_ask_for_the_mode_again(self, env):
        self.node.set_nvml(1, nvmlDeviceSetMigMode="hang")  # Another try would now show.
        self.node.restart_agent("--mig-on-demand")
        self.node.wait_for_phases("Ready", "Reconfiguring")
        assert read_mig(self.node.host.root, SLOTS[0]) == self.before

    def test_the_layout_settles_after_a_reboot(self, env):
        self.node.host.reboot()
        env.wait_for_reason("Settled")
        assert self.node.mig_instances(1) == [(0, 0)]


class TestPendingMigModeWithGatesOn(PendingMigModeSteps):
    gates = "on"


class TestPendingMigModeWithGatesOff(PendingMigModeSteps):
    gates = "off"


@both_ways
def test_a_waiting_pod_never_gets_a_gpu_that_is_meant_to_be_partitioned(env, real_node):
    env.controller.start_with_policy()
    real_node.simulate("h100,l4")
    real_node.set_nvml(0, nvmlDeviceSetMigMode="hang")
    env.put_layout({"migProfiles": {"1g.10gb": 7}})
    for name in ("first", "second"):
        real_node.create_pod(name)
    real_node.start_agent("--driver-timeout=60")
    real_node.wait_for_devices([GPU[1]])
    real_node.unset_nvml(0, "nvmlDeviceSetMigMode")
    real_node.run_pod("small", mig_request("1g.10gb"))
    assert sorted(real_node.pod(name)["spec"].get("nodeName", "") for name in ("first", "second")) == [
        "",
        real_node.name,
    ]


class TestVirtualFunctions(Scenario):
    def test_they_follow_a_layout(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("flex170:2")
        self.node.start_agent()
        env.put_layout({"slots": [SLOTS[0].upper()[5:]], "virtualFunctions": 2})
        functions = [f"0000-18-00-{n}-0x56c0" for n in (1, 2)]
        self.node.wait_for_devices([*functions, FLEX[1]])
        self.claim = self.node.allocate("vf", self.node.allocation_result(functions[1], INTEL))
        assert not self.node.prepare(self.claim, INTEL).error

    def test_they_come_back_after_a_reboot(self):
        self.node.agent.process.stop(signal.SIGKILL)
        self.node.host.reboot()
        self.node.start_agent()
        until("the functions to be back", lambda: not self.node.prepare(self.claim, INTEL).error)
        assert "/dev/dri/card4" in self.node.granted_device_nodes(self.node.prepare(self.claim, INTEL))

    def test_too_many_are_impossible(self, env):
        env.put_layout({"indexes": [0], "virtualFunctions": 32})
        env.wait_for_reason("Impossible", "31 virtual functions at most")

    def test_they_are_not_removed_under_a_claim(self, env):
        env.put_layout({"whole": True})
        env.wait_for_reason("Blocked")
        assert len(self.node.host.machine.cards) == 4
        self.node.unprepare(self.claim, INTEL)
        self.node.wait_for_devices(FLEX[:2])


class TestMigLabelInDevicePluginMode(Scenario):
    gates = "off"

    def test_the_single_strategy_advertises_partitions_as_gpus(self, env, real_node, tmp_path):
        env.controller.start_with_policy("dp")
        real_node.simulate("h100,flex170")
        entry = {"devices": [0], "mig-enabled": True, "mig-devices": {"3g.40gb": 1, "1g.10gb+me": 1}}
        self.file = tmp_path / "config.yaml"
        self.file.write_text(json.dumps({"version": "v1", "mig-configs": {"custom": [entry]}}), "utf-16")
        env.callback(real_node.set_labels, {"nvidia.com/mig.config": None})
        real_node.set_labels({"nvidia.com/mig.config": "all-3g.40gb"})
        env.put_layout({"vendor": "intel", "sharing": {"shares": 3}})
        real_node.start_agent("--mode=dp")
        real_node.wait_for_allocatable({NVIDIA_GPU: 2, I915: 3})
        labels = {
            "mig.config.state": "success",
            "gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb",
            "gpu.count": "2",
        }
        real_node.wait_for_labels({f"nvidia.com/{key}": value for key, value in labels.items()})

    def test_the_mixed_strategy_advertises_a_resource_for_each_profile(self, env, real_node):
        env.controller.change_policy(nvidia={"migStrategy": "mixed"})
        real_node.set_labels({"nvidia.com/mig.config": "custom"})
        self.configs = self.file.with_name("configs")
        self.configs.mkdir()
        strict = plugin_config({"gpu": 100}, renameByDefault=True, failRequestsGreaterThanOne=True)
        (self.configs / "strict").write_bytes(strict)
        (self.configs / "ten").write_bytes(plugin_config({"gpu": 10}))
        files = f"--mig-config={self.file}", f"--device-plugin-configs={self.configs}"
        real_node.restart_agent("--mode=dp", "--mig-strategy=mixed", *files)
        real_node.wait_for_allocatable({"nvidia.com/mig-3g.40gb": 1, "nvidia.com/mig-1g.10gb.me": 1, I915: 3})
        real_node.wait_for_labels(
            {"nvidia.com/mig-3g.40gb.memory": "40448", "nvidia.com/mig.strategy": "mixed"}
        )

    def test_pods_get_their_partitions(self, real_node):
        real_node.create_pod_with_limits("other", {I915: 1})
        real_node.run_pod_with_limits("pod", {"nvidia.com/mig-3g.40gb": 1, I915: 2})
        real_node.wait_running("other")
        assert real_node.gpu_device_nodes("pod") == ["dri/card1", "nvidia0"]
        assert real_node.gpu_device_nodes("other") == ["dri/card1"]
        assert len(real_node.shell("pod", "ls /dev/nvidia-caps").split()) == 2

    def test_the_state_label_follows_the_config_label(self, real_node):
        for name, state in (("unheard-of", "failed"), ("all-disabled", "pending")):
            real_node.set_labels({"nvidia.com/mig.config": name})
            real_node.wait_for_labels({"nvidia.com/mig.config.state": state})
        real_node.delete_pod("pod")
        real_node.wait_for_labels({"nvidia.com/mig.config.state": "success"})

    def test_shares_are_advertised_as_replicas(self, env, real_node):
        env.put_layout({"sharing": {"shares": 3}})
        real_node.wait_for_allocatable({NVIDIA_GPU: 3, I915: 3})
        real_node.run_pod_with_limits("shared", {NVIDIA_GPU: 1})
        assert real_node.gpu_device_nodes("shared") == ["nvidia0"]
        real_node.wait_for_labels(
            {"nvidia.com/gpu.replicas": "3", "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-SHARED"}
        )

    def test_the_device_plugins_config_shares_the_gpu_under_the_running_pod(self, env, real_node):
        env.callback(real_node.set_labels, {CONFIG_LABEL: None})
        real_node.set_labels({CONFIG_LABEL: "strict"})
        env.put_layout({"vendor": "intel", "sharing": {"shares": 3}})
        real_node.wait_for_allocatable({"nvidia.com/gpu.shared": 100, I915: 3})
        real_node.wait_for_labels(
            {"nvidia.com/gpu.replicas": "100", "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
        )
        real_node.create_pod_with_limits("greedy", {"nvidia.com/gpu.shared": 2})
        real_node.run_pod_with_limits("renamed", {"nvidia.com/gpu.shared": 1})
        assert real_node.gpu_device_nodes("renamed") == real_node.gpu_device_nodes("shared") == ["nvidia0"]
        until("its refusal", lambda: "failRequestsGreaterThanOne" in str(real_node.pod("greedy")["status"]))

    def test_a_label_that_names_no_config_is_reported_and_shrinks_nothing(self, env, real_node):
        real_node.set_labels({CONFIG_LABEL: "tne"})
        real_node.wait_for_event("DevicePluginConfigProblem")
        cause = "has no key 'tne'; it has strict, ten"
        until("the policy to say so", lambda: cause in str(env.controller.policy_status()["errors"]))
        for command in ("status", "doctor"):
            assert cause in " ".join(env.kubectl_gpu(command, code=3).stdout.split())
        assert real_node.allocatable() == {"nvidia.com/gpu.shared": 100, I915: 3}
        for pod in ("shared", "renamed"):
            real_node.wait_running(pod)


def test_a_layout_that_makes_no_sense_is_refused_at_once(env):
    for group, why in (
        ({}, "set migProfiles"),
        ({"whole": True, "virtualFunctions": 2}, "only one of"),
        ({"migProfiles": {"big": 1}}, "such as 1g.10gb"),
        ({"sharing": {"shares": 2, "memoryMiB": 1}}, "shares or memoryMiB"),
        ({"sharing": {"shares": 2}, "passthrough": True}, "cannot be combined"),
    ):
        with pytest.raises(Refused, match=why):
            env.put_layout(group)
    assert env.names(LAYOUTS) == []
