"""When a GPU's faults begin and end."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.health import MAX_FAULTS, XidClass
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.health import event_rules, gpu_health, rules
from gpuyard.kubeletplugin.health.gpu_health import CheckTime, GpuHealth
from gpuyard.vendors.nvidia.profile.xids import incident

DEFAULTS = AgentConfig()
LENIENT = AgentConfig(application_xids=[13], ignored_xids=[119])
WANTS_RESET = {"reset_wanted": 1, "recovery_wanted": 1}
HEALTHY = GpuHealth()


def check(health, now=1000, epoch="boot", problem=None, rates=None, **values):
    gpu = Gpu("nvidia", PciDevice("slot", 1), problem=problem and Unavailability(problem, ""))
    return rules.after_check(health, gpu, values, rates or {}, DEFAULTS, CheckTime(now, epoch))


def xid(health, number, config=DEFAULTS, epoch="boot"):
    return event_rules.after_driver_event(health, incident("slot", number), config, CheckTime(1, epoch))


def kinds(health):
    return [fault.kind for fault in health.faults]


@pytest.mark.parametrize(
    ("config", "fatal"),
    [
        (AgentConfig(unknown_xids=XidClass.HARDWARE), [79, 109, 777]),
        (DEFAULTS, [79, 109]),
        (AgentConfig(hardware_xids=[13], application_xids=[109]), [13, 79]),
    ],
)
def test_the_policy_can_override_the_table_of_xids(config, fatal):
    assert [number for number in (13, 31, 94, 79, 109, 777) if xid(HEALTHY, number, config).faults] == fatal


@given(st.lists(st.integers(90, 105) | st.none(), max_size=20))
def test_heat_is_a_fault_from_above_the_threshold_until_five_degrees_below_it(readings):
    health = HEALTHY
    hot = False
    for celsius in readings:
        before = health
        health = check(health, memory_temperature=celsius) if celsius else check(health)
        if celsius:
            hot = celsius > (95 if hot else 100)
        assert kinds(health) == (["MemoryTemperature"] if hot else [])
        if hot and before.faults:
            assert health.faults == before.faults


def test_a_hot_gpu_that_goes_to_sleep_has_cooled():
    assert kinds(check(check(HEALTHY, core_temperature=105), asleep=1)) == []


@pytest.mark.parametrize(
    "checks",
    [
        pytest.param([{"recovery_wanted": 0}], id="the driver never asked for a recovery"),
        pytest.param([{"epoch": "rebooted", "problem": UnavailableReason.NO_DRIVER}], id="no driver yet"),
        pytest.param([{"problem": UnavailableReason.HUNG}, {}], id="it hung and responds again"),
        pytest.param([WANTS_RESET], id="the driver asks for a reset"),
        pytest.param([WANTS_RESET, {}], id="the query failed once"),
        pytest.param([{"epoch": "rebooted", **WANTS_RESET}], id="a reboot did not help"),
    ],
)
@pytest.mark.parametrize("number", [79, 119])
def test_an_xid_stays_without_evidence_of_a_reset(number, checks):
    health = xid(HEALTHY, number)
    for arguments in checks:
        health = check(health, **arguments)
    assert kinds(health) == ["Xid"]


@pytest.mark.parametrize(
    "checks",
    [
        pytest.param([{"epoch": "rebooted"}], id="it responds after a reboot"),
        pytest.param([{"problem": UnavailableReason.LOST}, {}], id="it was lost and is back"),
        pytest.param([WANTS_RESET, {"reset_wanted": 0, "recovery_wanted": 0}], id="the driver stops asking"),
    ],
)
def test_an_xid_ends_on_evidence_of_a_reset(checks):
    health = xid(HEALTHY, 79)
    for arguments in checks:
        health = check(health, **arguments)
    assert kinds(health) == []


def test_an_xid_that_recurs_after_a_reboot_stays():
    assert kinds(check(xid(xid(HEALTHY, 79), 79, epoch="rebooted"), epoch="rebooted")) == ["Xid"]


def test_a_loss_from_before_an_xid_does_not_end_it():
    was_lost = check(HEALTHY, problem=UnavailableReason.LOST)
    assert kinds(check(xid(was_lost, 119), recovery_wanted=0)) == ["Xid"]


def test_only_an_overridden_hardware_xid_excuses_the_reset_that_follows_it():
    assert kinds(check(xid(HEALTHY, 119, LENIENT), **WANTS_RESET)) == []
    assert kinds(check(xid(HEALTHY, 13, LENIENT), **WANTS_RESET)) == ["ResetRequired"]


def test_an_overridden_xid_does_not_excuse_a_reset_that_was_already_due():
    needs_reset = check(HEALTHY, **WANTS_RESET)
    assert kinds(check(xid(needs_reset, 119, LENIENT), **WANTS_RESET)) == ["ResetRequired"]


def test_a_new_gpu_keeps_only_the_xids_that_it_reported_itself():
    health = xid(xid(GpuHealth("old"), 79), 48, epoch="rebound")
    assert [fault.xid for fault in gpu_health.for_gpu(health, "new", "rebound").faults] == [48]


def test_a_fault_that_is_found_again_after_a_reboot_keeps_its_id():
    faulty = check(HEALTHY, ecc_uncorrected=2)
    assert check(faulty, epoch="rebooted", ecc_uncorrected=2).faults[0].id == faulty.faults[0].id


def test_clearing_an_unknown_id_changes_nothing():
    faulty = check(HEALTHY, ecc_uncorrected=2)
    assert rules.after_clear_command(faulty, ["other"], {}, 0) == faulty


def test_cleared_errors_count_again_only_when_there_are_new_ones():
    faulty = check(HEALTHY, ecc_uncorrected=2)
    cleared = rules.after_clear_command(faulty, [faulty.faults[0].id], {"ecc_uncorrected": 2}, 0)
    assert kinds(check(cleared, ecc_uncorrected=2)) == []
    assert kinds(check(cleared, ecc_uncorrected=3)) == ["DoubleBitECC"]
    was_reset = check(cleared, ecc_uncorrected=0)
    assert kinds(check(was_reset, ecc_uncorrected=1)) == ["DoubleBitECC"]


def test_a_low_rate_of_link_errors_is_no_fault():
    assert kinds(check(HEALTHY, link_recoveries=7, rates={"link_replays": 50})) == []


def test_links_stay_faulty_for_ten_minutes_after_their_last_errors():
    faulty = check(HEALTHY, link_recoveries=7, rates={"link_replays": 60, "link_flit_errors": 60})
    assert kinds(check(faulty, 1599, link_recoveries=7)) == ["NVLinkErrors"]
    assert kinds(check(faulty, 1601, link_recoveries=7)) == []


def test_a_storm_of_different_xids_is_bounded():
    health = HEALTHY
    for number in range(200, 300):
        health = xid(health, number, AgentConfig(unknown_xids=XidClass.HARDWARE))
    assert len(health.faults) == MAX_FAULTS


def test_merging_two_agents_records_loses_no_xid():
    merged = gpu_health.merged(xid(xid(HEALTHY, 79), 31), xid(xid(HEALTHY, 79), 48))
    assert [fault.xid for fault in merged.faults] == [79, 48]
    assert merged.xids == {79: 1, 31: 1, 48: 1}


def test_merging_does_not_bring_back_a_cleared_fault():
    assert gpu_health.merged(GpuHealth(cleared_at=2), xid(HEALTHY, 79)).faults == ()
