"""Time slicing, MPS, and GPUs that several claims share."""

from uuid import uuid4

from e2e.sandbox.daemon import FORKED
from e2e.sandbox.kubeapi import claims
from e2e.sandbox.manifests import from_claim, opaque, request
from e2e.sandbox.names import FLEX, GPU, INTEL, SLOTS, mig_device
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from tests.support.claim_configs import mps, nvidia_config, time_slicing


class TestTimeSlicing(Scenario):
    def test_the_claims_interval_wins_over_the_classes_until_unprepare(self, env):
        self.node = env.add_node("l4:2")
        self.node.start_agent()
        card = self.node.host.machine.cards[0]
        of_class = opaque(time_slicing("Short"), source="FromClass", requests=["gpu"])
        for_others = from_claim(nvidia_config("VfioDeviceConfig"))
        for name, config, interval in (
            ("a", [*from_claim(time_slicing("Long")), of_class], "3"),
            ("b", [of_class, *for_others], "1"),
        ):
            claim = self.node.allocate(name, GPU[0], config=config)
            assert self.node.prepare(claim).error == ""
            assert self.node.host.setting(card, "timeslice") == interval
            self.node.unprepare(claim)
            assert self.node.host.setting(card, "timeslice") == "0"

    def test_a_bad_config_fails_only_its_own_claim(self):
        bad = self.node.allocate("bad", GPU[0], config=from_claim(mps("MigDeviceConfig"), requests=["gpu"]))
        self.good = self.node.allocate("good", GPU[1], config=from_claim(time_slicing("Medium")))
        answers = self.node.agent.plugin("gpu.nvidia.com").prepare(bad, self.good)
        assert "kind is 'MigDeviceConfig'" in answers[bad["uid"]].error
        assert answers[self.good["uid"]].error == ""

    def test_a_failed_reset_is_repeated_after_a_restart(self):
        refusal = self.node.host.root / ".simulator/refuse-settings"
        refusal.touch()
        self.node.unprepare(self.good)
        assert "Insufficient Permissions" in self.node.prepare(self.node.allocate("next", GPU[1])).error
        self.node.checkpoint.unlink()
        self.node.restart_agent()
        refusal.unlink()
        until(
            "the reset", lambda: self.node.host.setting(self.node.host.machine.cards[1], "timeslice") == "0"
        )


class TestMps(Scenario):
    def test_it_is_refused_unless_the_policy_allows_it(self, env):
        self.node = env.add_node("h100:2")
        self.node.start_agent("--mig-on-demand")
        self.card = self.node.host.machine.cards[0]
        limits = {"defaultPinnedDeviceMemoryLimit": "1Gi", "defaultPerDevicePinnedMemoryLimit": {"0": "2Gi"}}
        config = from_claim(mps(defaultActiveThreadPercentage=25, multiUser=True, **limits)) + from_claim(
            mps("MigDeviceConfig")
        )
        self.claim = self.node.allocate("mps", GPU[0], mig_device("1g10gb-19-0-0", 1), config=config)
        assert "an administrator can set nvidia.allowMPS" in self.node.prepare(self.claim).error
        assert self.node.prepared_claims() == set()
        assert self.node.mig_instances(1) == []
        assert self.node.cdi_specs() == []

    def test_it_serves_a_gpu_beside_an_on_demand_partition(self, env):
        self.node.restart_agent("--mig-on-demand", "--driver-timeout=3", "--allow-mps")
        assert "does not run yet" in self.node.prepare(self.claim).error
        self.folder = self.node.host.root / "dev/shm/gpuyard-mps" / self.claim["uid"]
        self.pod = self.node.sandbox.space.start(
            f"mps-{self.claim['uid']}", FORKED, "mps", self.folder, f"--host-root={self.node.host.root}"
        )
        env.callback(self.pod.stop)
        until("the daemons", lambda: not self.node.prepare(self.claim).error)
        self.whole, self.part = (self.folder / group / "pipe/control" for group in "01")
        assert self.whole.read_text().splitlines() == [
            f"devices {self.card.nvml['uuid']} -M",
            "set_default_active_thread_percentage 25",
            f"set_default_device_pinned_mem_limit {self.card.nvml['uuid']} 2048M",
        ]
        assert self.part.read_text().startswith("devices MIG-")
        assert self.node.host.setting(self.card, "mode") == "EXCLUSIVE_PROCESS"

    def test_a_claim_keeps_it_after_the_checkpoint_is_lost(self):
        specs = self.node.cdi_specs()
        self.node.checkpoint.unlink()
        self.node.restart_agent("--mig-on-demand")
        self.whole.write_text("")
        until("the daemon to come back", self.whole.read_text)
        assert self.node.cdi_specs() == specs
        assert not self.node.prepare(self.claim).error  # It keeps MPS, although this agent does not allow it.

    def test_unprepare_undoes_it(self):
        self.node.unprepare(self.claim)
        assert self.whole.read_text() == ""
        assert self.part.read_text() == ""
        assert self.node.host.setting(self.card, "mode") == "DEFAULT"
        assert self.node.mig_instances(1) == []
        assert self.pod.stop() == 0
        until("its folder to go", lambda: not self.folder.exists())

    def test_a_config_cannot_smuggle_in_a_command(self):
        self.node.restart_agent("--allow-mps")
        stray = from_claim(mps(defaultPerDevicePinnedMemoryLimit={"0\nquit": "1Gi"}))
        assert (
            "defaultPerDevicePinnedMemoryLimit"
            in self.node.prepare(self.node.allocate("bad", GPU[0], config=stray)).error
        )


class TestShares(Scenario):
    gates = "off"

    def test_two_pods_share_both_vendors_gpus(self, env, real_node):
        env.controller.start_with_policy()
        real_node.simulate("l4,flex170")
        env.put_layout({"vendor": "nvidia", "sharing": {"shares": 2}}, {"sharing": {"memoryMiB": 6144}})
        real_node.start_agent()
        env.wait_for_reason("Settled")
        for name in ("one", "two"):
            real_node.run_pod(name, request(), request(INTEL, "video"))
            assert real_node.gpu_device_nodes(name) == ["dri/card1", "nvidia0"]

    def test_no_pod_gets_more_than_the_limit(self, real_node):
        for name, wanted in (("third-share", request()), ("more-memory", request(INTEL))):
            real_node.create_pod(name, wanted)
            real_node.wait_unschedulable(name)
        assert real_node.devices()[f"{FLEX[1]}-share-1"]["capacity"]["memory"] == {"value": "6Gi"}
        assert "replicas" in real_node.wait_for_event("ConsumableCapacityUnavailable")

    def test_a_shared_gpu_cannot_be_taken_whole(self, real_node):
        assert "still held" in real_node.prepare(real_node.allocate("alone", GPU[0])).error

    def test_one_claim_cannot_change_a_shared_gpus_time_slice(self, real_node):
        rude = real_node.allocate("rude", f"{GPU[0]}-share-0", config=from_claim(time_slicing("Long")))
        assert "interval would change a GPU that other claims share" in real_node.prepare(rude).error

    def test_a_share_that_is_freed_goes_to_the_next_pod(self, real_node):
        for name in ("alone", "rude"):
            real_node.api.delete(f"{claims('default')}/{name}")
        real_node.delete_pod("one")
        real_node.wait_running_with_retries("third-share")


class TestConsumableCapacity(Scenario):
    """The first GPU is not shared, and a claim still has the amount of the second that it got earlier."""

    def test_the_earlier_claims_share_is_withheld(self, env, real_node):
        env.controller.start_with_policy()
        real_node.simulate("l4:4")
        env.put_layout({"slots": SLOTS[1:4], "sharing": {"shares": 2}})
        real_node.start_agent()
        env.wait_for_reason("Settled")
        amount = {"shareID": str(uuid4()), "consumedCapacity": {"shares": "1", "memory": "0"}}
        self.earlier = real_node.allocate("earlier", real_node.allocation_result(GPU[1]) | amount)
        assert real_node.prepare(self.earlier).error == ""
        every = [f"{gpu}-share-{number}" for gpu in GPU[1:4] for number in range(2)]
        self.left = [name for name in every if name != f"{GPU[1]}-share-1"]
        until("its share to be withheld", lambda: real_node.devices().keys() == {GPU[0], *self.left})

    def test_the_scheduler_gives_out_every_other_share(self, real_node):
        one_share = {"capacity": {"requests": {"shares": "1"}}}
        for name, count in (("two", 2), ("three", 3)):
            real_node.run_pod(name, request(count=count, **one_share))
        assert sorted(real_node.allocated_devices("two") + real_node.allocated_devices("three")) == self.left
        real_node.create_pod("last", request(**one_share))
        real_node.wait_unschedulable("last")
        assert real_node.prepare(self.earlier).error == "", "the kubelet repeats a prepare after its restart"

    def test_the_last_share_is_given_out_once_it_is_free(self, real_node):
        real_node.unprepare(self.earlier)
        real_node.wait_running("last")
        assert real_node.allocated_devices("last") == [f"{GPU[1]}-share-1"]
        assert "Kubernetes 1.35" in real_node.wait_for_event("ConsumableCapacityUnavailable")
