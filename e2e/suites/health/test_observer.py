"""An agent beside another stack."""

from e2e.sandbox.controller_env import entries_of_kind
from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from gpuyard.simulator.machine import SETTINGS_FOLDER


def load_driver(host, version):
    """Returns what the kernel says to a driver container, which first unloads the module."""
    (host.root / SETTINGS_FOLDER).mkdir(parents=True, exist_ok=True)
    request = host.root / SETTINGS_FOLDER / "upgrade.request"
    request.write_text(f"load {version}\n")
    host.react()
    return request.with_suffix(".answer").read_text().strip()


def vendor_series(node):
    return len(node.metric_values("DCGM_FI_DEV_GPU_TEMP")), len(node.metric_values("hw_gpu_info"))


class TestBecomingAnObserver(Scenario):
    def test_a_serving_agent_keeps_the_driver_loaded(self, env):
        self.node = env.add_node("l4,b60")
        self.node.start_agent("--vendor-metrics=intel")
        until("both vendors' names", lambda: vendor_series(self.node) == (1, 1))
        assert load_driver(self.node.host, "580.105.08") == "the module nvidia is in use"

    def test_an_observer_gives_up_the_vendors_metric_names(self):
        self.node.set_mode("none")
        until("only the names that were asked for", lambda: vendor_series(self.node) == (0, 1))

    def test_an_observer_lets_the_driver_be_upgraded(self):
        until("the module to be unloaded", lambda: load_driver(self.node.host, "580.105.08") == "ok")
        until(
            "the new driver", lambda: self.node.metric_values("gpuyard_gpu_info", driver_version="580.105.08")
        )
        assert self.node.metric_values("gpuyard_gpu_temperature_celsius", vendor="nvidia") == [35]
        assert self.node.metric_values("gpuyard_gpu_xids_watched", vendor="nvidia") == []


class TestHardwareChanges(Scenario):
    def test_a_hung_driver_is_no_gpus_fault(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node()
        self.other = self.node.simulate("b60").machine.cards[0]
        self.host = self.node.simulate("l4:2")
        self.node.start_agent("--driver-timeout=1")
        self.node.wait_for_phases("Ready", "Ready")
        with self.host.change() as machine:
            machine.nvml["hang"] = 1
            machine.cards[0].faults = ["hang"]
        for status in self.node.wait_for_phases("Initializing", "Initializing"):
            reasons = {c["type"]: (c["status"], c["reason"]) for c in status["conditions"]}
            assert reasons["DriverReady"] == ("False", "DriverHung")
            assert reasons["HardwareHealthy"][0] == "Unknown"

    def test_the_history_has_only_the_real_fault(self, env):
        with self.host.change() as machine:
            del machine.nvml["hang"]
            machine.cards[0].faults = []
        self.node.wait_for_phases("Ready", "Ready")
        with self.host.change() as machine:
            machine.cards[1].faults = ["lost"]
        entries = env.controller.history(
            lambda entries: entries_of_kind(entries, "fault", "fault"), gpu=self.node.serials()[1]
        )
        assert entries_of_kind(entries, "fault", "slot", "fault") == [(SLOTS[1], "Lost")]

    def test_another_vendors_gpu_takes_over_the_slots_object(self):
        with self.host.change() as machine:
            del machine.cards[0]
        self.node.wait_for_phases("Lost", "Lost")
        with self.host.change() as machine:
            machine.cards.insert(0, self.other)
        until(
            "the new card",
            lambda: self.node.physical_gpus()[0]["status"]["capabilities"]["vendor"] == "intel",
        )
        status = self.node.wait_for_phases("Ready", "Lost")[0]
        assert "gpuUUID" not in status["currentState"]
        assert self.node.physical_gpus()[0]["metadata"]["labels"]["gpuyard.dev/vendor"] == "intel"
