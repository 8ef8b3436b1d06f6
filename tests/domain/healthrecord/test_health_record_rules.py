"""The rules of the health records, step by step as the controller applies them."""

from dataclasses import replace
from itertools import count

import pytest

from gpuyard.api.clusterpolicy.repeat_offenders import RepeatOffenders
from gpuyard.api.gpuhealthrecord.names import MAX_INCIDENTS, Blame, record_name
from gpuyard.api.gpuhealthrecord.status import Card, HealthRecord, Workload
from gpuyard.api.health import Action, FaultKind
from gpuyard.domain.healthrecord.card_faults import recorded_card
from gpuyard.domain.healthrecord.faults import observe
from gpuyard.domain.healthrecord.incidents import DAY, is_blamed_on_workload, with_workloads
from gpuyard.domain.healthrecord.observations import Observation
from gpuyard.domain.healthrecord.verdicts import judge, keeps_card_out
from gpuyard.domain.reported_faults import ReportedFault

HOUR = 3600
SLOT = "0000:18:00.0"
JOB = [Workload(digest="job", gpus=8)]


def seen(card, node, *faults, slot=SLOT, **fields):
    identity = Card(uuid=f"GPU-{card}") if isinstance(card, str) else card
    return Observation(node, slot, identity, faults, **{"node_gpus": 8, "workloads": []} | fields)


class Fleet:
    def __init__(self):
        self.now = 1_800_000_000.5
        self.records = {}
        self.settings = RepeatOffenders()
        self._ids = count()

    def fault(self, error=119, action=Action.RESET):
        kind, xid = (FaultKind.XID, error) if isinstance(error, int) else (error, None)
        return ReportedFault(f"f{next(self._ids)}", kind, "it failed", self.now, action, xid)

    def step(self, *observations, after=0, clear=None):
        """Each step also shows that the records survive being stored, and that a repeat changes nothing."""
        self.now += after
        once = judge(observe(self.records, observations, self.now, clear), self.settings, self.now)
        self.records = {name: HealthRecord.model_validate(one.to_status()) for name, one in once.items()}
        assert judge(observe(self.records, observations, self.now, clear), self.settings, self.now) == once

    def fail_and_heal(self, card, error=119, *, after=4 * HOUR, node=None, **fields):
        self.now += after
        self.step(seen(card, node or f"node-{card}", self.fault(error), **fields))
        self.step(seen(card, node or f"node-{card}"), after=5)

    def __getitem__(self, card):
        return self.records[f"gpu-{card}"]

    def shown(self, card, node, slot=SLOT):
        """Return the faults that an agent shows for the record, if the card is in that slot."""
        recorded = recorded_card({"metadata": {"name": card}, "status": self[card].to_status()})
        assert bool(recorded) == keeps_card_out(self[card])
        return (
            [one.fault for one in recorded.faults if (one.node, one.slot) != (node, slot)] if recorded else []
        )

    def followed(self, card, node):
        return [
            ReportedFault(one.id, one.kind, one.message, one.since, one.action, one.xid, origin=one.origin)
            for one in self.shown(card, node)
        ]


@pytest.fixture
def fleet():
    return Fleet()


class TestFollowing:
    def test_a_fault_shows_in_every_slot_but_its_own(self, fleet):
        fleet.step(seen("a", "old", fleet.fault()))
        assert fleet.shown("a", "old") == []
        for node, slot in (("new", SLOT), ("old", "0000:2a:00.0")):
            (fault,) = fleet.shown("a", node, slot)
            assert (fault.xid, fault.origin, fault.action) == (119, f"old/{SLOT}", Action.VALIDATE)

    def test_the_advice_to_replace_follows(self, fleet):
        fleet.step(seen("a", "old", fleet.fault(FaultKind.ROW_REMAP_FAILURE, Action.REPLACE)))
        assert [fault.action for fault in fleet.shown("a", "new")] == [Action.REPLACE]

    def test_a_fault_that_ends_in_place_follows_no_more(self, fleet):
        fleet.fail_and_heal("a")
        assert fleet.shown("a", "new") == []

    @pytest.mark.parametrize("error", ["CoreTemperature", "PCIeFatalError", "RDMAPortDown", "SXid", 54, 74])
    def test_a_fault_of_the_slot_makes_no_record(self, fleet, error):
        fleet.step(seen("a", "old", fleet.fault(error)))
        assert fleet.records == {}

    def test_a_card_that_is_silent_or_in_no_node_has_not_healed(self, fleet):
        fleet.step(seen("a", "old", fleet.fault("Lost"), responds=False))
        fleet.step(seen("a", "old", responds=False), after=60)
        fleet.step(after=200 * DAY)
        assert [fault.kind for fault in fleet.shown("a", "new")] == [FaultKind.PREVIOUS_FAULT]

    def test_a_card_that_is_put_back_still_has_its_fault(self, fleet):
        fleet.step(seen("a", "old", fleet.fault()))
        fleet.step(seen("b", "old"), after=60)
        fleet.step(seen("a", "old"), after=60)
        assert len(fleet.shown("a", "old")) == 1
        assert list(fleet.records) == ["gpu-a"]

    @pytest.mark.parametrize("left", [{"node_ready": False}, {"responds": False, "on_bus": False}, {}])
    def test_a_validation_ends_it_whatever_the_old_slot_shows(self, fleet, left):
        fault = fleet.fault()
        fleet.step(seen("a", "old", fault))
        old = seen("a", "old", fault, **left)
        new = seen("a", "new", *fleet.followed("a", "new"))
        fleet.step(old, replace(new, validated_faults=["another"]), after=60)
        assert (fleet["a"].location.node, len(fleet["a"].faults)) == ("new", 1)
        fleet.step(old, replace(new, validated_faults=[fault.id]), after=60)
        fleet.step(old, seen("a", "new", node_ready=False), after=60)
        assert (fleet.shown("a", "new"), len(fleet["a"].incidents)) == ([], 1)

    def test_a_healthy_card_that_has_moved_is_not_lost(self, fleet):
        fleet.step(seen("a", "old", fleet.fault("Lost"), responds=False, on_bus=False), seen("a", "new"))
        assert fleet.records == {}

    @pytest.mark.parametrize("has_record", [False, True])
    def test_no_node_can_give_a_fault_to_a_card_that_works_in_another(self, fleet, has_record):
        if has_record:
            fleet.fail_and_heal("a", node="honest")
        fleet.now += HOUR
        claimed = seen("a", "lying", fleet.fault())
        fleet.step(claimed, seen("a", "honest"))
        assert not any(map(keeps_card_out, fleet.records.values()))
        fleet.step(claimed, seen("a", "honest", node_ready=False))
        assert len(fleet["a"].faults) == 1

    def test_a_person_clears_a_card_that_its_old_slot_reports_as_lost(self, fleet):
        lost = fleet.fault("Lost")
        empty_slot = seen("a", "old", lost, responds=False, on_bus=False)
        fleet.step(empty_slot)
        fleet.step(empty_slot, clear={"gpu-a": [lost.id]})
        fleet.step(empty_slot, after=HOUR)
        assert fleet.shown("a", "new") == []

    def test_two_gpus_that_share_only_a_serial_do_not_share_faults(self, fleet):
        board = Card(serial="1")
        fleet.step(seen(board, "n", fleet.fault("Wedged")), seen(board, "n", slot="0000:19:00.0"))
        assert list(fleet.records) == ["slot-n-0000-18-00-0"]
        assert not any(map(keeps_card_out, fleet.records.values()))


class TestRepeatOffenders:
    @pytest.mark.parametrize(
        ("errors", "pause", "reason"),
        [
            ([119] * 3, DAY, "it has had 3 incidents with Xid 119 within 3 days"),
            ([48] * 3, 200, "it has had 3 incidents with Xid 48 within 3 days"),
            ([119, 48, "Hung", 62, 79], HOUR, "it has had 5 incidents within 30 days"),
            ([119] * 5, 7 * DAY, "it has had 5 incidents within 30 days"),
        ],
    )
    def test_the_last_incident_brings_the_verdict_in_any_node(self, fleet, errors, pause, reason):
        for number, error in enumerate(errors):
            assert not any(record.verdict for record in fleet.records.values())
            fleet.fail_and_heal("a", error, after=pause, node=f"node-{number}")
        fleet.step(after=365 * DAY)
        (fault,) = fleet.shown("a", fleet["a"].location.node)
        assert (fault.kind, fault.action, fault.message) == (
            FaultKind.REPEAT_OFFENDER,
            Action.REPLACE,
            reason,
        )

    def test_a_failure_every_ten_days_brings_none(self, fleet):
        for _ in range(12):
            fleet.fail_and_heal("a", after=10 * DAY)
        assert fleet["a"].verdict is None

    def test_a_fault_that_returns_after_each_reset_is_one_incident(self, fleet):
        for _ in range(6):
            fleet.step(seen("a", "n", fleet.fault(48)), after=20)
            fleet.step(seen("a", "n"), after=DAY)
        assert len(fleet["a"].incidents) == 1

    def test_an_xid_that_the_driver_repeats_is_one_incident_for_three_hours(self, fleet):
        for _ in range(4):
            fleet.fail_and_heal("a", 119, after=HOUR)
        assert len(fleet["a"].incidents) == 2

    def test_clearing_the_verdict_starts_the_count_afresh(self, fleet):
        for _ in range(3):
            fleet.fail_and_heal("a")
        request = [fleet["a"].verdict.id]
        fleet.step(seen("a", "node-a", clear_requests=request))
        for _ in range(3):
            assert fleet["a"].verdict is None
            fleet.fail_and_heal("a")
        fleet.step(seen("a", "node-a", clear_requests=request))
        assert fleet["a"].verdict

    def test_the_policy_turns_verdicts_off(self, fleet):
        for _ in range(3):
            fleet.fail_and_heal("a")
        fleet.settings = RepeatOffenders(enabled=False)
        fleet.step()
        assert (fleet["a"].verdict, len(fleet["a"].incidents)) == (None, 3)

    @pytest.mark.parametrize(
        "settings",
        [{"sameErrorIncidents": 2, "sameErrorDays": 6}, {"anyErrorIncidents": 2, "anyErrorDays": 6}],
    )
    def test_the_policy_sets_the_limits(self, fleet, settings):
        fleet.settings = RepeatOffenders.model_validate(settings)
        for days in (0, 7, 5):
            assert not any(record.verdict for record in fleet.records.values())
            fleet.fail_and_heal("a", after=days * DAY)
        assert fleet["a"].verdict

    def test_a_card_known_only_by_its_slot_gets_no_verdict(self, fleet):
        for _ in range(6):
            fleet.fail_and_heal(Card(), "Wedged", node="n")
        (record,) = fleet.records.values()
        assert (len(record.incidents), keeps_card_out(record)) == (6, False)

    def test_a_verdict_waits_for_the_workloads_but_not_for_ever(self, fleet):
        for _ in range(3):
            fleet.fail_and_heal("a", workloads=None)
        assert fleet["a"].verdict is None
        fleet.step(after=120)
        assert fleet["a"].verdict

    def test_an_old_record_with_nothing_open_is_pruned(self, fleet):
        fleet.fail_and_heal("a")
        fleet.step(after=89 * DAY)
        assert list(fleet.records) == ["gpu-a"]
        fleet.step(after=2 * DAY)
        assert fleet.records == {}


class TestBlame:
    def test_a_workload_is_blamed_in_retrospect_and_the_verdict_is_withdrawn(self, fleet):
        for card in "aaab":
            fleet.fail_and_heal(card, workloads=JOB)
        assert fleet["a"].verdict
        fleet.fail_and_heal("c", workloads=None)
        fleet.records["gpu-c"] = with_workloads(fleet["c"], fleet["c"].incidents[0].id, JOB)
        fleet.step()
        assert all(is_blamed_on_workload(fleet[card]) for card in "abc")
        assert fleet.shown("a", "new") == []

    @pytest.mark.parametrize(
        ("errors", "fields"),
        [
            ([48] * 3, {}),
            ([79] * 3, {}),
            ([119, 109, 62], {}),
            ([119] * 3, {"after": 13 * HOUR}),
            ([119] * 3, {"workloads": [Workload(digest="job", gpus=16384)]}),
        ],
        ids=["memory", "bus", "different errors", "too far apart", "a huge job"],
    )
    def test_a_workload_is_not_blamed_for_bad_luck(self, fleet, errors, fields):
        for card, error in zip("abc", errors, strict=True):
            fleet.fail_and_heal(card, error, **{"workloads": JOB} | fields)
        assert not any(map(is_blamed_on_workload, fleet.records.values()))

    def test_the_policy_says_how_many_cards_blame_a_workload(self, fleet):
        fleet.settings = RepeatOffenders.model_validate({"workloadCards": 2})
        for card in "ab":
            fleet.fail_and_heal(card, workloads=JOB)
        assert is_blamed_on_workload(fleet["a"])

    def test_a_memory_error_in_the_same_incident_puts_the_blame_back(self, fleet):
        for card in "abc":
            fleet.fail_and_heal(card, workloads=JOB)
        fleet.step(seen("c", "node-c", fleet.fault(48)))
        assert [is_blamed_on_workload(fleet[card]) for card in "abc"] == [True, True, False]

    def test_a_bad_workload_does_not_push_out_the_incidents_that_count(self, fleet):
        fleet.fail_and_heal("a", 48)
        for _ in range(MAX_INCIDENTS + 1):
            for card in "abc":
                fleet.fail_and_heal(card, 62, after=200, workloads=JOB)
        assert (len(fleet["a"].incidents), fleet["a"].incidents[0].errors) == (MAX_INCIDENTS, ["Xid 48"])

    @pytest.mark.parametrize(("cards", "blame"), [("abcde", Blame.NODE), ("abcd", Blame.CARD)])
    def test_most_of_a_node_failing_at_once_blames_the_node(self, fleet, cards, blame):
        fleet.step(*(seen(card, "n", fleet.fault(79), slot=card) for card in cards))
        for card in cards:
            assert fleet[card].incidents[0].blame is blame
            assert bool(fleet.shown(card, "new")) == (blame is Blame.CARD)


@pytest.mark.parametrize(
    ("uuid", "serial", "name"),
    [("GPU-AB-12", "7", "gpu-ab-12"), (None, "16X", "serial-16x"), (None, None, "slot-n-0000-18-00-0")],
)
def test_a_record_is_named_after_the_best_identity(uuid, serial, name):
    assert record_name(uuid, serial, "n", SLOT) == name


def test_serials_that_no_name_can_hold_get_different_valid_names():
    names = {record_name(None, serial) for serial in ("a/b", "a b", "a" * 300, "-a")}
    assert len(names) == 4
    assert all(name.removeprefix("serial-").isalnum() and len(name) < 64 for name in names)
