"""When faults begin and end."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.health import MAX_FAULTS, XidClass
from gpuyard.domain.agent_config import HealthSettings
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.health import rules, store
from gpuyard.kubeletplugin.health.rules import CheckTime, GpuHealth
from gpuyard.vendors.nvidia.profile.xids import incident

DEFAULTS = HealthSettings()


def check(record, now=1000, epoch="boot", problem=None, rates=None, **values):
    gpu = Gpu("nvidia", PciDevice("slot", 1), problem=problem and Unavailability(problem, ""))
    return rules.after_check(record, gpu, values, rates or {}, DEFAULTS, CheckTime(now, epoch))


def xid(record, number, settings=DEFAULTS, epoch="boot"):
    return rules.after_driver_event(record, incident("slot", number), settings, CheckTime(1, epoch))


def kinds(record):
    return [fault.kind for fault in record.faults]


@pytest.mark.parametrize(
    ("settings", "fatal"),
    [
        (HealthSettings(unknown_xids=XidClass.HARDWARE), [79, 109, 777]),
        (DEFAULTS, [79, 109]),
        (HealthSettings(xids={13: XidClass.HARDWARE, 109: XidClass.APPLICATION}), [13, 79]),
    ],
)
def test_the_table_can_be_overridden(settings, fatal):
    assert [n for n in (13, 31, 94, 79, 109, 777) if xid(GpuHealth(), n, settings).faults] == fatal


@given(st.lists(st.integers(90, 105) | st.none(), max_size=20))
def test_heat_is_a_fault_from_above_the_threshold_until_five_degrees_below_it(readings):
    record, hot = GpuHealth(), False
    for celsius in readings:
        before, record = record, check(record, **({"memory_temperature": celsius} if celsius else {}))
        hot = hot if celsius is None else celsius > (95 if hot else 100)
        assert kinds(record) == ["MemoryTemperature"] * hot
        assert not (hot and before.faults) or before.faults == record.faults


def test_an_xid_ends_only_on_evidence_of_a_reset():
    sick = xid(GpuHealth(), 79)
    assert kinds(check(sick, recovery_wanted=0)) == ["Xid"]
    assert kinds(check(sick, epoch="rebooted", problem=UnavailableReason.NO_DRIVER)) == ["Xid"]
    assert kinds(check(check(sick, problem=UnavailableReason.HUNG))) == ["Xid"]
    assert kinds(check(xid(sick, 79, epoch="rebooted"), epoch="rebooted")) == ["Xid"]
    assert kinds(check(sick, epoch="rebooted")) == []
    assert kinds(check(check(sick, problem=UnavailableReason.LOST))) == []
    assert kinds(asked := check(sick, reset_wanted=1, recovery_wanted=1)) == ["Xid"]
    assert kinds(check(asked)) == ["Xid"]  # The query failed this once.
    assert kinds(check(asked, reset_wanted=0, recovery_wanted=0)) == []


WISH = {"reset_wanted": 1, "recovery_wanted": 1}
LENIENT = HealthSettings(xids={13: XidClass.APPLICATION, 119: XidClass.IGNORED})


def test_only_a_hardware_xid_that_is_overruled_excuses_a_reset_and_never_one_that_was_due():
    assert [kinds(check(xid(GpuHealth(), n, LENIENT), **WISH)) for n in (13, 119)] == [["ResetRequired"], []]
    assert kinds(check(xid(check(GpuHealth(), **WISH), 119, LENIENT), **WISH)) == ["ResetRequired"]


def test_neither_a_reboot_that_did_not_help_nor_an_earlier_recovery_ends_an_xid():
    assert kinds(check(xid(GpuHealth(), 119), epoch="rebooted", **WISH)) == ["Xid"]
    assert kinds(check(xid(check(GpuHealth(), problem=UnavailableReason.LOST), 119), recovery_wanted=0)) == [
        "Xid"
    ]


def test_a_hot_card_that_sleeps_has_cooled_and_a_new_card_keeps_only_what_it_said_itself():
    assert kinds(check(check(GpuHealth(), core_temperature=105), asleep=1)) == []
    swapped = rules.for_gpu(xid(xid(GpuHealth("old"), 79), 48, epoch="rebound"), "new", "rebound")
    assert [fault.xid for fault in swapped.faults] == [48]


def test_errors_that_were_cleared_by_command_count_again_only_when_there_are_more():
    sick = check(GpuHealth(), ecc_uncorrected=2)
    assert check(sick, epoch="rebooted", ecc_uncorrected=2).faults[0].id == sick.faults[0].id
    assert rules.after_clear_command(sick, ["other"], {}, 0) == sick
    cleared = rules.after_clear_command(sick, [sick.faults[0].id], {"ecc_uncorrected": 2}, 0)
    assert [kinds(check(cleared, ecc_uncorrected=n)) for n in (2, 3)] == [[], ["DoubleBitECC"]]
    assert kinds(check(check(cleared, ecc_uncorrected=0), ecc_uncorrected=1)) == ["DoubleBitECC"]


def test_links_are_faulty_while_errors_rise_and_for_ten_minutes_after():
    assert kinds(check(GpuHealth(), link_recoveries=7, rates={"link_replays": 50})) == []
    sick = check(GpuHealth(), link_recoveries=7, rates={"link_replays": 60, "link_flit_errors": 60})
    assert [kinds(check(sick, now, link_recoveries=7)) for now in (1599, 1601)] == [["NVLinkErrors"], []]


def test_a_storm_of_different_xids_is_bounded_and_two_agents_lose_none():
    record = GpuHealth()
    for number in range(200, 300):
        record = xid(record, number, HealthSettings(unknown_xids=XidClass.HARDWARE))
    assert len(record.faults) == MAX_FAULTS
    both = rules.merged(xid(xid(GpuHealth(), 79), 31), xid(xid(GpuHealth(), 79), 48))
    assert ([fault.xid for fault in both.faults], both.xids) == ([79, 48], {79: 1, 31: 1, 48: 1})
    assert rules.merged(GpuHealth(cleared_at=2), xid(GpuHealth(), 79)).faults == ()


def health_file(path, node):
    return store.HealthStore(path.parent, path.parent, node, ())


def test_version_1_of_the_file_reads_as_it_was_written_and_not_on_another_node(tmp_path):
    fault = {"id": "ab", "kind": "Xid", "message": "Xid 79", "since": 1.5, "epoch": "boot/7", "xid": 79}
    slot = {"card": "GPU-1", "faults": [fault], "accepted": {"ResetRequired": 1}, "awaitsRecovery": True}
    slot |= {"wasLost": False, "linkErrorsAt": 0, "xids": {"79": 2}, "clearedAt": 0}
    (path := tmp_path / "health.json").write_text(
        json.dumps(v1 := {"version": 1, "node": "a", "slots": {"s": slot}})
    )
    health_file(path, "a").write(loaded := health_file(path, "a").read())
    assert (kinds(loaded.slots["s"]), json.loads(path.read_text())) == (["Xid"], v1)
    assert health_file(path, "b").read().slots == {}


@pytest.mark.parametrize(
    "text", ["{", '{"version": 2}', '{"version": 1, "slots": {"s": {"faults": [{"since": NaN}]}}}']
)
def test_a_file_that_cannot_be_used_is_kept(tmp_path, text):
    (path := tmp_path / "health.json").write_text(text)
    assert (
        health_file(path, "a").read().slots,
        [kept.read_text() for kept in tmp_path.glob("*.unreadable-*")],
    ) == (
        {},
        [text],
    )
