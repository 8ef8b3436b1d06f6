"""An A100 changes its MIG mode only with a reset, which the agent does by itself once the GPU is idle."""

from e2e.sandbox import product_image
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.manifests import mig_request, request
from e2e.sandbox.names import GPU, NVIDIA, SLOTS, mig_device
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from gpuyard.simulator.nvidia import persistence
from gpuyard.simulator.partitions import read_mig

CONFIG = "nvidia.com/mig.config"
STATE = "nvidia.com/mig.config.state"


def modes(node):
    return [read_mig(node.host.root, card.address).get("mig", "0") for card in node.host.machine.cards]


def halves(*indexes):
    return [mig_device(f"3g20gb-9-{place}", index) for index in indexes for place in ("0-3", "4-7")]


def running_container(node, pod):
    (status,) = node.pod(pod)["status"]["containerStatuses"]
    return status["containerID"], status["state"]["running"]


def test_with_the_default_policy_the_label_switches_mig_without_disturbing_a_pod(env, real_node):
    real_node.sandbox.ctr("images", "import", product_image.archive())
    with real_node.simulate("a100:3").change() as machine:
        persistence.start_daemon(machine)
    env.controller.start(f"--agent-image={product_image.IMAGE}", f"--host-root={real_node.host.root}")
    env.controller.create_policy()
    env.callback(real_node.set_labels, {CONFIG: None})
    try:
        last = f"device.attributes['resource.kubernetes.io'].pciBusID == '{SLOTS[2]}'"
        real_node.run_pod("tenant", request(NVIDIA, cel=last))
        tenant = running_container(real_node, "tenant")

        real_node.set_labels({CONFIG: "all-3g.20gb"})
        real_node.wait_for_devices(halves(0, 1))
        assert modes(real_node) == ["1", "1", "0"]
        assert real_node.labels()[STATE] == "pending"
        real_node.run_pod("small", mig_request("3g.20gb"))
        assert running_container(real_node, "tenant") == tenant

        real_node.delete_pod("tenant")
        real_node.wait_for_labels({STATE: "success"})
        real_node.wait_for_devices(halves(0, 1, 2))

        real_node.delete_pod("small")
        real_node.set_labels({CONFIG: "all-disabled"})
        real_node.wait_for_devices(GPU[:3])
        real_node.wait_for_labels({STATE: "success"})
        assert modes(real_node) == ["0", "0", "0"]
        assert [card.open_in for card in real_node.host.machine.cards] == [[persistence.DAEMON]] * 3
        assert real_node.events("GPUMaintenanceStarted") == []
    finally:
        env.api.delete(pods("default"))
        until("the pods to go", lambda: not env.api.get(pods("default"))["items"])
        env.api.delete(claims("default"))


class TestFailedReset(Scenario):
    def test_it_holds_up_no_other_gpu(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("a100:3")
        self.node.set_card(0, open_in=["nv-hostengine"])
        self.node.set_card(1, faults=["stubborn"])
        self.node.set_labels({CONFIG: "all-3g.20gb"})
        self.node.start_agent()
        self.node.wait_for_labels({STATE: "failed"})
        self.node.wait_for_devices(halves(2))

    def test_the_status_says_why(self):
        statuses = self.node.wait_for_phases("Reconfiguring", "Reconfiguring", "Ready")
        in_use, unchanged, _ = (
            c for status in statuses for c in status["conditions"] if c["type"] == "Configured"
        )
        assert in_use["reason"] == "ModeChangePending"
        assert "In use by another client" in in_use["message"]
        assert unchanged["reason"] == "ModeChangePending"
        assert "the mode is as it was" in unchanged["message"]

    def test_it_is_tried_again(self):
        self.node.set_card(0, open_in=[])
        self.node.wait_for_devices(halves(0, 2))
        self.node.host.reboot()
        self.node.wait_for_labels({STATE: "success"})

    def test_a_layout_can_turn_mig_off_again(self, env):
        env.put_layout({"indexes": [0], "whole": True})
        env.wait_for_reason("Settled")
        self.node.wait_for_devices([GPU[0], *halves(1, 2)])
