"""Remediation on a real kubelet: a reset, a reboot, a card that neither repairs, and an approval."""

import json
import signal

from e2e.sandbox.kubeapi import CORDONS, REMEDIATIONS
from e2e.sandbox.manifests import in_slot, request
from e2e.sandbox.names import GPU, SLOTS
from e2e.sandbox.waiting import NotYet, until, until_equal
from e2e.suites.maintenance.node_pods import add_gpu_node, start_controller
from e2e.suites.scenario import Scenario
from gpuyard.api.gpuremediation.names import REPLACEMENT_CONDITION


def wait_for_state(env, slot, state):
    def status():
        items = env.api.get(REMEDIATIONS)["items"]
        (found,) = [item.get("status", {}) for item in items if item["spec"]["gpu"]["slot"] == slot] or [{}]
        if found.get("state") != state:
            raise NotYet(found)
        return found

    return until(f"{slot} to be {state}", status)


def outcomes(status):
    return [(attempt["step"], attempt["outcome"]) for attempt in status["attempts"]]


def replacement_conditions(node):
    conditions = node.api.get(node.path)["status"]["conditions"]
    return [condition for condition in conditions if condition["type"] == REPLACEMENT_CONDITION]


def give_systemctl(node):
    """The Job enters the simulated host's root, so this stand-in is the only systemctl that it can reach."""
    with node.host.change() as machine:
        machine.reboot_requests = 0
    node.sandbox.restart_kubelet_in_boot(node.host.machine.boot_id)


class TestAuto(Scenario):
    def test_a_reset_heals_a_fault_and_evicts_only_that_gpus_pod(self, env, shared_kubelets):
        remediation = {"mode": "auto", "allowReboot": True, "settleSeconds": 2}
        start_controller(
            env, health={"remediation": remediation}, disruption={"podDeletion": {"force": True}}
        )
        self.node = node = add_gpu_node(env, shared_kubelets[0], "h100:3", prepare=give_systemctl)
        node.wait_for_devices(GPU[:3])
        for index, name in enumerate(("affected", "neighbour")):
            node.create_pod(name, request(cel=in_slot(index)))
        node.wait_running("affected")
        node.wait_running("neighbour")
        neighbour = node.pod("neighbour")["status"]["containerStatuses"]

        node.host.fault(SLOTS[0], "xid=119")
        until("the GPU to be withdrawn", lambda: GPU[0] not in node.devices())
        node.create_pod("waiting", request(cel=in_slot(0)))

        def has_the_gpu():
            # The claim is read first, so the remediation cannot have been read before an early allocation.
            if "allocation" in node.claim("waiting").get("status", {}):
                return env.api.get(REMEDIATIONS)["items"][0]["status"]
            return None

        status = until("the waiting pod to get the GPU", has_the_gpu)
        assert (status["state"], outcomes(status)) == ("Repaired", [("Reset", "Passed")])
        node.wait_running("waiting")
        assert sorted(env.live_pods()) == ["neighbour", "waiting"]
        assert node.pod("neighbour")["status"]["containerStatuses"] == neighbour
        assert node.host.machine.reboot_requests == 0

    def test_a_fault_that_survives_its_reset_gets_a_reboot_of_the_drained_node(self, env):
        node = self.node
        node.host.fault(SLOTS[2], "xid=95,survives=reboot")
        node.wait_for_condition("GPUMaintenance", "Releasing")
        node.host.fault(SLOTS[1], "xid=79,needs=reboot")
        until("the request to reboot", lambda: node.host.machine.reboot_requests)
        assert env.live_pods() == []
        assert node.is_cordoned()

    def test_one_reboot_heals_one_card_and_the_other_is_marked(self, env):
        node = self.node
        env.controller.daemon.process.stop(signal.SIGKILL)
        node.agent.process.stop(signal.SIGKILL)
        node.sandbox.reboot_with_kubelet_stopped()
        node.host.reboot()
        node.launch_agent()
        env.controller.launch()
        node.sandbox.restart_kubelet_in_boot(node.host.machine.boot_id)

        marked = wait_for_state(env, SLOTS[2], "MarkedForReplacement")
        assert outcomes(marked) == [("Reset", "FaultRemained"), ("Reboot", "FaultRemained")]
        condition = node.wait_for_condition(REPLACEMENT_CONDITION, "MarkedForReplacement", node.serials()[2])
        assert condition["status"] == "True"
        assert SLOTS[2] in node.wait_for_event("GPUMarkedForReplacement")
        healed = outcomes(wait_for_state(env, SLOTS[1], "Repaired"))
        assert (healed[0][0], healed[-1][1]) == ("Reboot", "Passed")
        node.wait_for_devices(GPU[:2])
        until("the node to be in service", node.is_in_service)
        assert node.host.machine.reboot_requests == 1

    def test_the_marked_card_has_a_report_that_names_no_pod(self, env):
        serial = self.node.serials()[2]
        assert "MarkedForReplacement" in env.kubectl_gpu("remediation", "list").stdout
        port = f"--local-port={env.controller.history_port()}"
        output = env.kubectl_gpu("remediation", "report", serial, port).stdout
        assert json.loads(output)["remediation"]["gpu"]["serial"] == serial
        assert "neighbour" not in output

    def test_a_bare_off_lifts_the_condition_and_only_a_release_lifts_the_hold(self, env):
        node = self.node
        env.controller.change_policy(health={"remediation": {"mode": False}})
        until_equal(lambda: (len(env.names(REMEDIATIONS)), replacement_conditions(node)), (1, []))
        assert len(env.names(CORDONS)) == 1
        node.host.fault(SLOTS[2], "clear")
        assert env.kubectl_gpu("remediation", "release", node.serials()[2]).returncode == 0
        until_equal(lambda: (env.names(REMEDIATIONS), env.names(CORDONS)), ([], []))
        node.wait_for_devices(GPU[:3])

    def test_an_approved_reset_ends_a_fault_of_which_the_driver_knows_nothing(self, env):
        node = self.node
        env.controller.change_policy(health={"remediation": {"mode": "approve"}})
        node.host.fault(SLOTS[0], "xid=62,log-only")
        assert outcomes(wait_for_state(env, SLOTS[0], "WaitingForApproval")) == []
        assert env.kubectl_gpu("remediation", "approve", node.serials()[0], "--step=Reset").returncode == 0
        assert outcomes(wait_for_state(env, SLOTS[0], "Repaired")) == [("Reset", "Passed")]
