"""Remediation stops when too much of the fleet fails at once, until a person resumes it."""

import signal

from e2e.sandbox.kubeapi import REMEDIATIONS
from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until_equal


def test_it_stays_open_across_a_controllers_death_until_it_is_resumed(env):
    def states():
        return [item.get("status", {}).get("state") for item in env.api.get(REMEDIATIONS)["items"]]

    env.controller.start_with_policy()
    for node in (env.add_schedulable_node("h100:1"), env.add_schedulable_node("h100:1")):
        node.wait_for_phases("Ready")
        node.host.fault(SLOTS[0], "xid=119")
        node.wait_for_phases("Failed")
    env.controller.change_policy(health={"remediation": {"mode": "approve"}})
    env.controller.wait_for_condition("RemediationReady", "CircuitBreakerOpen")
    env.controller.daemon.process.stop(signal.SIGKILL)
    assert states() == []

    env.controller.launch()
    assert env.kubectl_gpu("remediation", "resume").returncode == 0
    until_equal(states, ["WaitingForApproval"] * 2)
