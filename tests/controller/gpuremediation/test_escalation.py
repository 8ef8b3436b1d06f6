"""Which step a faulty GPU gets, and what each outcome is taken to show."""

import pytest

from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.gpuremediation.escalation import RECURRENCE_SECONDS
from tests.controller.gpuremediation.fleet import SLOTS, Fleet, faulty

MARKED = "MarkedForReplacement"


@pytest.mark.parametrize(
    ("actions", "state", "step"),
    [
        (["Reset"], "Waiting", "Reset"),
        (["Reset", "Reboot"], "Waiting", "Reboot"),
        (["Inspect", "Reset"], "Waiting", "Reset"),
        (["Validate"], "Waiting", "Validate"),
        (["Reboot", "Replace"], MARKED, "Replace"),
        (["Inspect"], "NeedsAttention", None),
        (["Validate", "Inspect"], "NeedsAttention", None),
        (["Reset", "Reflash"], "NeedsAttention", None),
    ],
)
def test_the_most_drastic_action_chooses_the_first_step(actions, state, step):
    fleet = Fleet()
    for action in actions:
        fleet.card.fail(action, kind=action)
    fleet.settle()
    assert fleet.summary[:2] == (state, step)
    assert bool(fleet.holds) == bool(step)


def test_a_card_is_held_from_before_its_reset_until_it_has_passed():
    fleet = Fleet()
    fleet.card.fail()
    fleet.plan_once()
    assert [hold.spec["uuid"] for hold in fleet.holds.values()] == [fleet.card.gpu.uuid]
    assert fleet.rollouts() == []
    fleet.settle()
    fleet.card.faults = []
    fleet.start(MaintenanceStep.VALIDATING)
    assert fleet.holds
    fleet.finish()
    assert (fleet.summary, fleet.holds) == (("Repaired", None, "Validated"), {})
    fleet.settle(RECURRENCE_SECONDS + 1)
    assert fleet.remediations == {}


def test_the_hold_lasts_until_the_validations_pod_has_given_the_gpu_up():
    fleet = faulty()
    fleet.card.in_use = True
    fleet.finish(heals=True)
    assert (fleet.summary[0], bool(fleet.holds), fleet.rollouts()) == ("InProgress", True, [])
    fleet.card.in_use = False
    fleet.settle()
    assert (fleet.outcomes, fleet.holds) == ([("Reset", "Passed")], {})


def test_a_fault_that_survives_both_repairs_is_marked_and_only_then_gets_the_condition():
    fleet = faulty()
    fleet.survive()
    assert (fleet.summary[1], fleet.conditions()) == ("Reboot", {})
    fleet.survive()
    assert fleet.outcomes == [("Reset", "FaultRemained"), ("Reboot", "FaultRemained")]
    assert fleet.remediation.status.report.cause == "after a reboot: it has Xid"
    assert list(fleet.conditions()) == ["node-0"]


def test_a_card_that_fails_validation_goes_up_although_it_shows_no_fault():
    fleet = faulty("Validate")
    for step in ("Validate", "Reset", "Reboot"):
        assert fleet.summary[1] == step
        fleet.finish(heals=True, validation="failedGpus")
    assert fleet.summary[0] == MARKED


def test_a_fault_that_followed_its_card_starts_nothing_more_once_the_card_has_passed():
    fleet = faulty("Validate")
    fleet.finish()
    assert fleet.summary[0] == "Repaired"
    fleet.settle(301)
    assert fleet.summary[:2] == ("Waiting", "Validate")


def test_a_skipped_validation_neither_frees_the_card_nor_counts_against_it():
    fleet = faulty()
    fleet.finish(heals=True, validation=None)
    for _ in range(3):
        assert fleet.summary[1] == "Validate"
        fleet.settle(86400)
        fleet.finish(validation=None)
    assert fleet.summary == ("NeedsAttention", "Validate", "NotValidated")
    assert fleet.holds


def test_a_neighbour_that_fails_the_maintenance_is_not_held_against_the_card():
    fleet = faulty()
    fleet.finish(MaintenanceStep.RETURNING, f"{SLOTS[1]} is hot", heals=True)
    fleet.finish(failure="the stage cuda failed on another GPU")
    assert fleet.outcomes == [("Reset", "NotValidated"), ("Validate", "Passed")]


@pytest.mark.parametrize(
    ("step", "failure"),
    [
        (MaintenanceStep.EVICTING, "after 600 s of Evicting: a PodDisruptionBudget"),
        (MaintenanceStep.ACTING, "it did not end within 600 s; can its images be pulled?"),
        (MaintenanceStep.ACTING, "reset exited with 1: nvidia-smi is not installed with the driver"),
        (MaintenanceStep.ACTING, "reset exited with 1: Unknown Error: In use by another client"),
    ],
)
def test_a_step_that_could_not_run_is_repeated_later_and_never_goes_up(step, failure):
    fleet = faulty()
    for delay in (300, 1200, 4800):
        fleet.finish(step, failure)
        fleet.settle(delay - 10)
        assert (fleet.summary[1:], fleet.rollouts()) == (("Reset", "StepNotRun"), [])
        fleet.settle(10)
    fleet.finish(step, failure)
    assert fleet.summary[0] == "NeedsAttention"
    fleet.edit_spec(approved=fleet.remediation.status.step_id)
    assert fleet.rollouts()


def test_a_reset_that_the_driver_cannot_make_leads_to_a_reboot():
    fleet = faulty()
    fleet.finish(MaintenanceStep.ACTING, "reset exited with 1: GPU is lost")
    assert fleet.summary[1] == "Reboot"


def test_a_driver_that_is_not_up_after_the_reboot_is_not_held_against_the_card():
    fleet = faulty("Reboot")
    fleet.card.driver_problem = "NoDriver"
    fleet.survive()
    assert (fleet.summary[2], fleet.outcomes) == ("WaitingForDriver", [("Reboot", "NotValidated")])


@pytest.mark.parametrize(
    ("later", "kind", "is_blamed", "step"),
    [
        (3600, "Xid", False, "Reboot"),
        (3600, "Xid", True, "Reset"),
        (3600, "DoubleBitECC", False, "Reset"),
        (RECURRENCE_SECONDS + 1, "Xid", False, "Reset"),
    ],
)
def test_only_the_same_fault_that_is_back_soon_goes_up(later, kind, is_blamed, step):
    fleet = faulty()
    fleet.finish(heals=True)
    fleet.inputs["is_blamed_on_workload"] = lambda _: is_blamed
    fleet.card.fail(kind=kind)
    fleet.settle(later)
    assert fleet.summary[1] == step


def test_a_mark_is_undone_once_a_workload_is_blamed():
    fleet = faulty("Reboot")
    fleet.survive()
    assert fleet.conditions()
    fleet.inputs["is_blamed_on_workload"] = lambda _: True
    fleet.settle()
    assert (fleet.summary, fleet.conditions()) == (("NeedsAttention", None, "WorkloadBlamed"), {})


def test_no_card_is_marked_for_the_fault_of_a_switch():
    fleet = faulty("Reboot", "SXid")
    fleet.survive()
    assert fleet.summary == ("NeedsAttention", None, "InspectionRequired")


def test_a_card_beyond_repair_is_drained_before_it_is_marked():
    fleet = Fleet()
    fleet.card.in_use = True
    fleet.card.fail("Replace")
    fleet.settle()
    assert fleet.conditions() == {}
    fleet.finish(MaintenanceStep.EVICTING)
    assert (fleet.summary[0], fleet.outcomes) == (MARKED, [("Replace", "Drained")])


def test_a_fault_that_ends_by_itself_evicts_no_pod():
    fleet = Fleet(mode="approve")
    fleet.card.in_use = True
    fleet.card.fail()
    fleet.settle()
    fleet.card.faults = []
    fleet.settle()
    assert (fleet.summary, fleet.holds) == (("Repaired", None, "FaultEnded"), {})


def test_a_fault_that_a_released_driver_hides_has_not_ended():
    fleet = faulty(mode="approve")
    fleet.card.faults = []
    fleet.card.driver_problem = "Released"
    fleet.settle()
    assert fleet.summary == ("Waiting", "Reset", "WaitingForDriver")
