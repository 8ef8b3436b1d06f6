"""Node labels, from a real agent and a real controller."""

import signal

from e2e.sandbox.kubeapi import PHYSICAL_GPUS, POLICIES
from e2e.sandbox.waiting import until
from e2e.suites.inventory.gpuid_labels import SERIAL_LABELS, serial_labels
from e2e.suites.scenario import Scenario
from gpuyard.simulator import replay_capture

COUNT, DRIVER, PRODUCT = "gpuyard.dev/gpu.count", "nvidia.com/cuda.driver-version", "nvidia.com/gpu.product"


def label(env, node, labels):
    env.api.patch(node.path, {"metadata": {"labels": labels}})


def test_real_captures_give_gpuids_labels_in_one_patch(env, real_capture, discover, tmp_path):
    captures = {name: real_capture(name) for name in SERIAL_LABELS}
    env.controller.start_with_policy()
    for name, capture in captures.items():
        node = env.add_node()
        node.host = replay_capture.create(tmp_path / name, capture)
        node.start_agent()
        labels = until("labels", lambda: node.labels())  # noqa: B023
        assert serial_labels(labels) == SERIAL_LABELS[name]
        assert labels == discover("--nvidia-smi-xml", capture, output="labels")
        node.wait_for_phases(*["Ready"] * int(labels[COUNT]))
        env.controller.wait_for_label_patches(node.name, 1)


def test_odd_text_gives_valid_labels_but_stays_whole_in_the_physical_gpu(env, discover):
    env.controller.start_with_policy()
    for name, value in (("TITAN X (Pascal)", "TITAN-X-Pascal"), ("N" * 80, "N" * 63)):
        node = env.add_node("l4:3,flex170")
        with node.host.change() as machine:
            for card, serial in zip(machine.cards, ("N/A", "a b/ü", "7"), strict=False):
                card.nvml |= {"name": name, "serial": serial}
        node.start_agent()
        labels = node.wait_for_labels({PRODUCT: value, "gpu.intel.com/product": "Flex_170"})
        assert serial_labels(labels) == {"gpu-0": "7", "gpu-1": "na", "gpu-2": "a-b"}
        assert labels == discover("--host-root", node.host.root, output="labels")
        status = node.physical_gpus()[1]["status"]
        assert status["capabilities"]["productName"] == name
        assert status["identity"]["serial"] == "a b/ü"


class TestStableLabels(Scenario):
    def test_the_labels_of_others_are_spared(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("h100:4")
        self.others = {
            "team": "vision",
            "nvidia.com/gpu.deploy.driver": "true",
            "gpuid.github.com.example/x": "y",
        }
        self.nfd = "gpuyard.feature.node.kubernetes.io/gpu-pci"
        label(env, self.node, self.others | {self.nfd: "true", "gpuid.github.com/gpu-7": "left-by-gpuid"})
        self.node.start_agent()
        self.labels = self.node.wait_for_labels({COUNT: "4", "gpuid.github.com/gpu-7": None})
        assert self.others.items() <= self.labels.items()

    def test_no_label_flaps_across_restarts(self, env):
        self.node.wait_for_phases(*["Ready"] * 4)
        version = env.api.get(self.node.path)["metadata"]["resourceVersion"]

        # A reboot, after which the driver is late; a new controller; and the objects are deleted.
        env.controller.daemon.process.stop(signal.SIGKILL)
        self.node.agent.process.stop(signal.SIGKILL)
        with self.node.host.change() as machine:
            machine.driver_root = None
        env.controller.start()
        self.node.start_agent()
        self.node.wait_for_phases(*["Initializing"] * 4)
        with self.node.host.change() as machine:
            machine.driver_root = "/"
        self.node.wait_for_phases(*["Ready"] * 4)
        env.api.delete(PHYSICAL_GPUS)
        self.node.wait_for_phases(*["Ready"] * 4)
        assert env.api.get(self.node.path)["metadata"]["resourceVersion"] == version

    def test_a_change_is_one_patch(self, env):
        # NFD's label goes, and the agent with it.
        label(env, self.node, {self.nfd: None})
        self.node.agent.process.stop()
        with self.node.host.change() as machine:
            machine.driver_version = machine.nvml["driver_version"] = "580.105.08"
        self.node.start_agent()
        assert self.node.wait_for_labels({DRIVER: "580.105.08"}).keys() == self.labels.keys() - {self.nfd}
        env.controller.wait_for_label_patches(self.node.name, 1)

    def test_an_edited_label_is_repaired(self, env):
        label(env, self.node, {COUNT: "9", PRODUCT: None})
        self.node.wait_for_labels({COUNT: "4", PRODUCT: self.labels[PRODUCT]})

    def test_switching_them_off_removes_only_ours(self, env):
        env.controller.change_policy(inventory={"nodeLabels": False})
        until("ours to go", lambda: self.node.labels() == self.others)


class TestBesideAnotherStack(Scenario):
    def test_an_observer_leaves_its_labels_alone(self, env):
        env.controller.start_with_policy("none")
        self.beside = env.add_node("h100:2")
        self.alone = env.add_node("h100:2")
        self.theirs = {
            PRODUCT: "NVIDIA-H100-80GB-HBM3-SHARED",
            "nvidia.com/gpu.count": "2",
            "gpuid.github.com/gpu-5": "x",
        }
        label(env, self.beside, self.theirs)
        for node in (self.beside, self.alone):
            node.start_agent("--mode=none")
        labels = self.beside.wait_for_labels({COUNT: "2"})
        assert {
            key: value for key, value in labels.items() if not key.startswith("gpuyard.dev/")
        } == self.theirs
        assert {key.partition("/")[0] for key in self.alone.wait_for_labels({COUNT: "2"})} == {
            "gpuyard.dev",
            "gpuid.github.com",
        }

    def test_a_teardown_removes_only_our_labels(self, env):
        self.alone.set_mode("dra")
        self.alone.wait_for_labels({PRODUCT: "NVIDIA-H100-80GB-HBM3"})
        for node in (self.beside, self.alone):
            node.agent.process.stop()
        env.api.delete(POLICIES)
        until("the policy to go", lambda: not env.api.get(POLICIES)["items"])
        assert self.beside.labels() == self.theirs
        assert self.alone.labels() == {"gpuyard.dev/mode": "dra"}
        assert env.api.get(PHYSICAL_GPUS)["items"] == []
