"""Reboots: those that remediation makes, and those that others make."""

import asyncio

import pytest

from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.gpuremediation.actions import JobActions
from gpuyard.controller.gpuremediation.attempts import NODE_RETURN_SECONDS
from gpuyard.controller.maintenance.jobs import JobRunner
from gpuyard.controller.maintenance.rollout import MaintenanceFailed
from tests.controller.gpuremediation.fleet import SLOTS, Fleet, faulty
from tests.controller.maintenance.fake_cluster import FakeApi


def test_with_reboots_off_the_gpu_is_drained_and_a_persons_reboot_counts():
    fleet = Fleet(allowReboot=False)
    fleet.card.in_use = True
    fleet.card.fail("Reboot")
    fleet.settle()
    (rollout,) = fleet.rollouts()
    assert (rollout.strategy.steps, rollout.tasks["node-0"].slots) == (["Evicting"], [SLOTS[0]])
    fleet.finish(MaintenanceStep.EVICTING)
    assert (fleet.summary, fleet.rollouts()) == (("NeedsAttention", "Reboot", "RebootRequired"), [])

    fleet.reboot()
    fleet.card.faults = []
    fleet.card.in_use = False
    fleet.settle()
    assert fleet.holds
    fleet.finish()
    assert fleet.outcomes == [("Drain", "Drained"), ("Reboot", "NotValidated"), ("Validate", "Passed")]


def test_a_status_from_before_the_boot_does_not_show_that_the_fault_survived():
    fleet = faulty("Reboot")
    fleet.reboot(agent_reports=False)
    assert fleet.rollouts() == []
    fleet.settle(3600)
    assert (fleet.summary[2], fleet.outcomes) == ("WaitingForAgent", [])

    fleet.reboot()
    fleet.settle()
    fleet.settle(50)
    assert fleet.summary[0] == "InProgress"
    fleet.settle(10)
    assert fleet.summary[0] == "MarkedForReplacement"


def test_two_cards_of_one_node_share_a_reboot():
    fleet = faulty("Reboot")
    other = fleet.cards[1]
    other.fail("Reboot")
    fleet.settle()
    fleet.start(MaintenanceStep.ACTING)
    other.faults = []
    fleet.finish(heals=True)
    assert fleet.remediation_of(other).status.step == "Validate"
    assert not any(rollout.strategy.drains_node for rollout in fleet.rollouts())


def test_a_node_that_a_person_has_cordoned_is_rebooted_only_with_approval():
    fleet = Fleet()
    fleet.change_node(unschedulable=True)
    fleet.card.fail("Reboot")
    fleet.settle()
    assert fleet.summary == ("WaitingForApproval", "Reboot", "NodeCordoned")
    fleet.edit_spec(approved=fleet.remediation.status.step_id)
    assert fleet.rollouts()


def test_a_node_that_does_not_come_back_keeps_its_maintenance_and_gets_the_condition():
    fleet = faulty("Reboot")
    fleet.start(MaintenanceStep.ACTING)
    fleet.change_node(ready=False)
    fleet.settle(NODE_RETURN_SECONDS)
    assert fleet.conditions()["node-0"].reason == "NodeDidNotReturn"
    assert fleet.rollouts()
    fleet.edit_spec(release="1")
    assert (fleet.conditions(), fleet.rollouts()) == ({}, [])


def test_a_node_that_is_about_to_go_down_stays_in_maintenance_without_its_remediation():
    fleet = faulty("Reboot")
    active = fleet.start(MaintenanceStep.ACTING)
    fleet.remediations = {}
    assert [rollout.revision for rollout in fleet.rollouts()] == [active.revision]


class Rebooting:
    def __init__(self):
        self.fleet = faulty("Reboot")
        self.active = self.fleet.start(MaintenanceStep.ACTING)
        self.api = FakeApi()

    def act(self):
        """Each call has new objects, as a new controller would."""
        actions = JobActions(self.api, JobRunner(self.api, "gpuyard"), lambda: self.fleet.now)
        return asyncio.run(actions.reboot(self.fleet.snapshot(), "node-0", self.active))

    def fail_job(self, exit_code):
        (job,) = self.api.objects.values()
        job["status"] = {"conditions": [{"type": "Failed", "status": "True"}]}
        container = {"name": "reboot", "state": {"terminated": {"exitCode": exit_code, "message": "why"}}}
        self.api.objects["/api/v1/namespaces/gpuyard/pods/a"] = {"status": {"containerStatuses": [container]}}


def test_one_job_asks_for_the_reboot_and_only_the_boot_id_ends_the_step():
    node = Rebooting()
    assert node.act()
    node.fail_job(137)
    assert node.act()
    node.fleet.change_node(ready=False)
    node.fleet.now += 86400
    assert node.act() == "the node is down"
    node.api.objects.clear()
    node.fleet.reboot()
    node.fleet.change_node(ready=True)
    assert node.act() is None
    (job,) = node.api.created
    assert "--boot-id=boot-0" in job["spec"]["template"]["spec"]["containers"][0]["args"]


def test_a_host_that_refuses_fails_the_step_at_once():
    node = Rebooting()
    node.act()
    node.fail_job(1)
    with pytest.raises(MaintenanceFailed, match="why"):
        node.act()


def test_a_host_that_stays_up_fails_the_step_in_the_end():
    node = Rebooting()
    node.fleet.now += 1000
    with pytest.raises(MaintenanceFailed, match="still up"):
        node.act()
