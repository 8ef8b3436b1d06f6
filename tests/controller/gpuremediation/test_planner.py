"""Which GPUs get a remediation, what holds a step back, and how a remediation ends."""

from dataclasses import replace

import pytest

from gpuyard.api.maintenance import VALIDATION_ANNOTATION, MaintenanceStep
from gpuyard.controller.clusterpolicy.ignored_fields import ignored_fields
from gpuyard.controller.gpuremediation import breaker, planner
from gpuyard.domain.cordon import CordonTarget
from gpuyard.domain.node_annotations import ValidationRecord, to_annotation
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.validation_stages import GpuValidation, StageResult
from tests.controller.gpuremediation.fleet import SLOTS, Fleet, faulty, marked

PLAN = {
    "metadata": {"name": "h100", "creationTimestamp": "1"},
    "spec": {"deviceId": "0x2330", "defaultResetType": "nvidia"},
}


@pytest.mark.parametrize("mode", ["off", False])
def test_nothing_is_done_while_the_mode_is_off(mode):
    assert faulty(mode=mode).remediations == {}


def test_a_gpu_that_is_not_selected_is_left_alone():
    fleet = Fleet()
    fleet.card.selected = False
    fleet.card.fail()
    fleet.settle()
    assert fleet.remediations == {}


@pytest.mark.parametrize(("action", "remediations"), [("Reset", 0), ("Reboot", 1)])
def test_a_recovery_plan_keeps_the_gpus_for_which_it_offers_something(action, remediations):
    fleet = Fleet()
    fleet.inputs["recovery_plans"] = [PLAN]
    fleet.card.fail(action)
    fleet.settle()
    assert len(fleet.remediations) == remediations


def test_an_approval_is_for_one_attempt_at_one_step():
    fleet = faulty(mode="approve")
    assert (fleet.summary[0], fleet.rollouts()) == ("WaitingForApproval", [])
    fleet.edit_spec(approved=fleet.remediation.status.step_id)
    fleet.survive()
    assert (fleet.summary[:2], fleet.rollouts()) == (("WaitingForApproval", "Reboot"), [])


def test_an_approved_reset_does_not_become_a_reboot():
    fleet = faulty(mode="approve")
    fleet.edit_spec(approved=fleet.remediation.status.step_id)
    fleet.start(MaintenanceStep.EVICTING)
    fleet.card.fail("Reboot", "Lost")
    fleet.settle()
    assert (fleet.summary[:2], fleet.rollouts()) == (("WaitingForApproval", "Reboot"), [])


def test_the_other_partitions_serve_until_the_reset_is_approved():
    fleet = Fleet(mode="approve")
    fleet.card.fail(device="gpu-0-mig-1g")
    fleet.settle()
    assert not fleet.holds
    fleet.edit_spec(approved=fleet.remediation.status.step_id)
    assert fleet.holds


def test_a_persons_cordon_holds_the_step_back_until_it_is_approved():
    fleet = Fleet()
    fleet.inputs["other_cordons"] = {CordonTarget.by_slot("node-0", SLOTS[0]): "inc-7"}
    fleet.card.fail()
    fleet.settle()
    assert (fleet.summary[2], fleet.holds) == ("Cordoned", {})
    fleet.edit_spec(approved=fleet.remediation.status.step_id)
    assert fleet.rollouts()


def test_no_card_is_marked_while_maintenance_is_paused():
    fleet = Fleet()
    fleet.policy = {"disruption": {"paused": True}}
    fleet.card.fail("Replace")
    fleet.settle()
    assert (fleet.summary, fleet.conditions()) == (("Waiting", "Replace", "Paused"), {})


@pytest.mark.parametrize(("capability", "drained"), [("9.0", SLOTS[:1]), ("8.0", SLOTS[:1]), ("7.0", SLOTS)])
def test_linked_gpus_are_reset_together_only_before_ampere(capability, drained):
    fleet = Fleet()
    for card in fleet.cards:
        card.change(compute_capability=capability, link_group="nvlink-0")
    fleet.card.fail()
    fleet.settle()
    assert fleet.rollouts()[0].tasks["node-0"].slots == list(drained)


@pytest.mark.parametrize(
    ("settings", "serial", "step", "drained"),
    [
        ({"xpuSmiImage": "xpu-smi:1"}, "other", "Reset", SLOTS[:1]),
        ({"xpuSmiImage": "xpu-smi:1"}, "board", "Reset", SLOTS),
        ({}, "other", "Reboot", SLOTS),
    ],
)
def test_an_intel_gpu_is_reset_with_its_board_if_the_policy_has_an_image(settings, serial, step, drained):
    fleet = Fleet(**settings)
    fleet.cards[0].change(vendor="intel", uuid=None, serial="board")
    fleet.cards[1].change(vendor="intel", uuid=None, serial=serial)
    fleet.card.fail(kind="Wedged")
    fleet.settle()
    assert (fleet.summary[1], fleet.rollouts()[0].tasks["node-0"].slots) == (step, list(drained))


def test_a_card_that_could_not_be_identified_is_held_by_its_uuid_once_it_can():
    fleet = Fleet()
    known = fleet.card.gpu
    fleet.card.change(uuid=None, serial=None)
    fleet.card.fail("Reboot", "InitFailed")
    fleet.settle()
    assert [hold.spec["slot"] for hold in fleet.holds.values()] == [SLOTS[0]]
    fleet.card.gpu = known
    fleet.settle()
    assert [hold.spec["uuid"] for hold in fleet.holds.values()] == [known.uuid]


@pytest.mark.parametrize(("is_ready", "remediations"), [(True, 0), (False, 1)])
def test_a_card_that_another_ready_node_has_too_gets_no_remediation(is_ready, remediations):
    fleet = Fleet()
    fleet.change_node("node-1", ready=is_ready)
    fleet.card.change(uuid=fleet.cards[2].gpu.uuid)
    fleet.card.fail("Replace")
    fleet.settle()
    assert len(fleet.remediations) == remediations


def test_a_slots_hold_does_not_move_to_the_uuid_of_another_nodes_card():
    fleet = Fleet()
    fleet.card.change(uuid=None, serial=None)
    fleet.card.fail("Replace")
    fleet.settle()
    holds = fleet.holds
    fleet.card.change(uuid=fleet.cards[2].gpu.uuid)
    fleet.card.faults = []
    fleet.settle()
    assert (fleet.holds, list(fleet.conditions())) == (holds, ["node-0"])


def test_a_marked_card_takes_its_hold_and_the_condition_with_it():
    fleet = marked()
    holds = fleet.holds
    moved = replace(fleet.card, node="node-1", faults=[])
    moved.change(pci=PciDevice("0000:3a:00.0", 0x10DE))
    fleet.card.on_bus = False
    fleet.cards.append(moved)
    fleet.settle()
    assert (fleet.holds, list(fleet.conditions()), len(fleet.remediations)) == (holds, ["node-1"], 1)


def test_a_replaced_card_frees_its_node_and_stays_held():
    fleet = marked()
    fleet.card.change(uuid="GPU-new", serial="new")
    fleet.card.faults = []
    fleet.settle(30 * 86400)
    assert (fleet.summary[2], fleet.conditions()) == ("Removed", {})
    assert [hold.spec["uuid"] for hold in fleet.holds.values()] == ["GPU-node-0-0"]


def test_a_released_card_is_left_alone_until_it_has_a_new_fault():
    fleet = marked()
    fleet.edit_spec(release="1")
    fleet.settle(30 * 86400)
    assert (fleet.summary[0], fleet.holds, fleet.conditions()) == ("Released", {}, {})
    fleet.card.faults = []
    fleet.card.fail()
    fleet.settle()
    assert fleet.summary[:2] == ("Waiting", "Reset")


@pytest.mark.parametrize(
    ("step", "goes_on"), [(MaintenanceStep.EVICTING, False), (MaintenanceStep.ACTING, True)]
)
def test_switching_off_ends_everything_but_a_repair_that_has_begun(step, goes_on):
    fleet = faulty()
    fleet.start(step)
    fleet.settings["mode"] = "off"
    fleet.settle()
    assert (bool(fleet.holds), bool(fleet.rollouts())) == (goes_on, goes_on)
    fleet.states = {}
    fleet.settle()
    assert fleet.remediations == {}


def fail_nodes(fleet, numbers, action="Reset"):
    for number in numbers:
        fleet.cards[2 * number].fail(action, since=fleet.now)
    fleet.settle()


@pytest.mark.parametrize(
    ("nodes", "limit", "failing", "opens"),
    [
        (1, "10%", 1, False),
        (2, "10%", 1, False),
        (2, "10%", 2, True),
        (2, 0, 1, False),
        (30, "10%", 3, False),
        (30, "10%", 4, True),
    ],
)
def test_the_circuit_breaker_opens_above_its_limit(nodes, limit, failing, opens):
    fleet = Fleet(nodes, circuitBreaker={"maxFailingNodes": limit})
    fail_nodes(fleet, range(failing))
    assert (fleet.breaker.is_open, bool(fleet.holds)) == (opens, not opens)


def test_failures_far_apart_and_heat_do_not_open_the_circuit_breaker():
    fleet = Fleet(3, circuitBreaker={"windowSeconds": 60})
    fail_nodes(fleet, [0])
    fail_nodes(fleet, [2], "Inspect")
    fleet.settle(61)
    fail_nodes(fleet, [1])
    assert not fleet.breaker.is_open


def test_nothing_starts_until_a_person_resumes_and_the_old_faults_then_do_not_count():
    fleet = Fleet(4)
    fail_nodes(fleet, [0])
    fail_nodes(fleet, [1, 2], "Replace")
    fleet.settle(86400)
    assert (fleet.summary[2], fleet.rollouts(), fleet.conditions()) == ("CircuitBreakerOpen", [], {})
    fleet.breaker = breaker.resumed(fleet.breaker, fleet.now)
    fleet.settle()
    assert (len(fleet.rollouts()), sorted(fleet.conditions())) == (1, ["node-1", "node-2"])


def test_an_unreadable_circuit_breaker_counts_as_open():
    assert breaker.parse_breaker('{"version": 2}').is_open


def test_gpus_that_wait_for_a_person_do_not_crowd_out_those_that_can_be_repaired(monkeypatch):
    monkeypatch.setattr(planner, "MAX_OPEN", 2)
    fleet = Fleet(5)
    fail_nodes(fleet, [1, 2, 3, 4], "Inspect")
    fail_nodes(fleet, [0])
    assert (len(fleet.remediations), fleet.summary[1]) == (3, "Reset")


@pytest.mark.parametrize(("mode", "ignored"), [(False, ["spec.health.remediation"]), ("auto", [])])
def test_the_other_settings_are_reported_as_ignored_while_the_mode_is_off(mode, ignored):
    assert list(ignored_fields(Fleet(mode=mode).snapshot().spec, ())) == ignored


def test_a_marked_card_stays_held_after_switching_off_until_it_is_released():
    fleet = faulty("Replace")
    fleet.settings["mode"] = "off"
    fleet.settle()
    assert (fleet.summary[0], len(fleet.holds)) == ("MarkedForReplacement", 1)
    fleet.edit_spec(release="now")
    assert fleet.remediations == {}


def failed_smoke_test(card="GPU-node-0-0", age=0):
    fleet = Fleet()
    result = GpuValidation(SLOTS[0], StageResult.FAILED, "cuda: the sum is wrong", card=card)
    record = ValidationRecord.model_validate(
        {"token": "smoke", "time": fleet.now - age, "failedGpus": [SLOTS[0]], "gpus": [result]}
    )
    fleet.change_node("node-0", annotations={VALIDATION_ANNOTATION: to_annotation(record)})
    fleet.settle()
    return fleet


def test_a_card_that_only_fails_a_validation_is_held_and_reset():
    fleet = failed_smoke_test()
    assert (fleet.summary[1], len(fleet.holds)) == ("Reset", 1)
    assert "the sum is wrong" in fleet.remediation.status.faults[0].message
    fleet.finish()
    assert fleet.summary[0] == "Repaired"


def test_a_failed_validation_does_not_undo_a_release():
    fleet = failed_smoke_test()
    fleet.edit_spec(release="now")
    fleet.settle()
    assert (fleet.summary[0], len(fleet.holds)) == ("Released", 0)


@pytest.mark.parametrize("failure", [{"card": "GPU-that-was-here-before"}, {"age": 86401}])
def test_another_cards_or_an_old_validation_starts_nothing(failure):
    assert failed_smoke_test(**failure).remediations == {}
