"""Warnings, their promotion, events that are read late, and faults that a card brings with it."""

from dataclasses import replace

import pytest

from gpuyard.api.health import Action, FaultKind, Severity, XidClass
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import CardFault, DriverEvent, Finding, HealthFault
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.health import event_rules, gpu_health, rules
from gpuyard.kubeletplugin.health.event_rules import RECENT_SECONDS, WARNING_SECONDS
from gpuyard.kubeletplugin.health.gpu_health import CheckTime, GpuHealth
from gpuyard.kubeletplugin.health.store import HealthStore, StoredHealth
from gpuyard.kubeletplugin.state import NodeState

DEFAULTS = AgentConfig()
PROMOTING = AgentConfig(promote_warnings=(FaultKind.SXID,))
GPU = Gpu("nvidia", PciDevice("slot", 1), uuid="GPU-1")
HEALTHY = GpuHealth()
NOW = 1_000_000
TIMEOUT = DriverEvent("slot", FaultKind.XID, "Xid 119", 119)
SWITCH_ERROR = DriverEvent("slot", FaultKind.SXID, "SXid 20034", xid_class=None, evidence="the line")
NARROW = Finding(Severity.WARNING, Action.INSPECT, "its link is narrow", "x8 of x16")


def heard(health, event, now=NOW, config=DEFAULTS):
    return event_rules.after_driver_event(health, event, config, CheckTime(now, "boot"))


def read_late(health, event, age, *, is_confirmed=False):
    event = replace(event, occurred=NOW - age)
    at = CheckTime(NOW, "boot")
    return event_rules.after_late_event(health, event, DEFAULTS, at, is_confirmed=is_confirmed)


def check(health, findings=None, now=NOW, epoch="boot", config=DEFAULTS, **values):
    at = CheckTime(now, epoch)
    return rules.after_check(health, GPU, values, {}, config, at, further_findings=findings)


def kinds(health):
    return [fault.kind for fault in health.faults], [warning.kind for warning in health.warnings]


def test_an_uncertain_event_warns_until_a_day_after_it_last_occurred():
    warned = heard(heard(HEALTHY, SWITCH_ERROR), SWITCH_ERROR, NOW + 5000)
    assert kinds(warned) == ([], ["SXid"])
    assert warned.warnings[0].evidence == "the line"
    assert check(warned, now=NOW + 5000 + WARNING_SECONDS).warnings == warned.warnings
    assert check(warned, now=NOW + 6000 + WARNING_SECONDS).warnings == ()
    assert check(warned, epoch="rebooted").warnings == ()


def test_the_class_for_unknown_xids_does_not_apply_to_other_events():
    strict = AgentConfig(unknown_xids=XidClass.HARDWARE)
    assert kinds(heard(HEALTHY, SWITCH_ERROR, config=strict)) == ([], ["SXid"])


def test_a_promoted_warning_is_a_fault_that_does_not_expire():
    health = check(heard(HEALTHY, SWITCH_ERROR), now=NOW + 2 * WARNING_SECONDS, config=PROMOTING)
    assert [fault.kind for fault in health.effective_faults(PROMOTING.promote_warnings)] == ["SXid"]
    assert health.effective_warnings(PROMOTING.promote_warnings) == ()
    assert health.effective_faults(()) == ()


def test_a_check_raises_keeps_and_ends_a_warning():
    warned = check(HEALTHY, {FaultKind.PCIE_LINK_NARROW: NARROW})
    assert (warned.warnings[0].action, warned.warnings[0].evidence) == (Action.INSPECT, "x8 of x16")
    assert check(warned, {FaultKind.PCIE_LINK_NARROW: NARROW}, now=NOW + 5) == warned
    assert check(warned, {}) == warned
    assert check(warned, {FaultKind.PCIE_LINK_NARROW: None}) == HEALTHY


def test_a_check_does_not_end_a_warning_from_the_kernels_log():
    warned = heard(HEALTHY, replace(SWITCH_ERROR, kind=FaultKind.PCIE_ERRORS))
    assert check(warned, {FaultKind.PCIE_ERRORS: None}) == warned


def test_a_finding_changes_its_severity_in_both_directions():
    kind = FaultKind.PCIE_LINK_NARROW
    faulty = check(check(HEALTHY, {kind: NARROW}), {kind: replace(NARROW, severity=Severity.FAULT)})
    assert kinds(faulty) == ([kind], [])
    assert kinds(check(faulty, {kind: NARROW})) == ([], [kind])


@pytest.mark.parametrize("log_first", [True, False])
def test_an_xid_from_both_sources_counts_once_and_has_the_logs_verdict(log_first):
    from_nvml = DriverEvent("slot", FaultKind.XID, "Xid 149", 149, xid_class=None)
    from_log = replace(from_nvml, xid_class=XidClass.HARDWARE, evidence="NETIR Fatal")
    first, second = (from_log, from_nvml) if log_first else (from_nvml, from_log)
    health = heard(heard(HEALTHY, first), replace(second, is_duplicate=True))
    assert (health.xids, kinds(health)) == ({149: 1}, (["Xid"], []))
    assert health.faults[0].evidence == "NETIR Fatal"


def test_the_drivers_request_for_a_reboot_overrides_the_action_of_an_xid():
    faulty = heard(HEALTHY, TIMEOUT)
    assert check(faulty, recovery_wanted=1, reset_wanted=1).faults[0].action is Action.RESET
    assert check(faulty, recovery_wanted=1, reset_wanted=1, reboot_wanted=1).faults[0].action is Action.REBOOT


@pytest.mark.parametrize("kind", [FaultKind.INIT_FAILED, FaultKind.PCIE_LINK_DOWN])
def test_a_gpu_that_responds_has_started_and_has_a_link(kind):
    faulty = heard(HEALTHY, DriverEvent("slot", kind, "it is unreachable"))
    assert kinds(faulty) == ([kind], [])
    assert check(faulty).faults == ()


@pytest.mark.parametrize(
    ("age", "is_confirmed", "expected"),
    [
        (RECENT_SECONDS, False, (["Xid"], [])),
        (RECENT_SECONDS + 1, False, ([], ["Xid"])),
        (WARNING_SECONDS + 1, False, ([], [])),
        (WARNING_SECONDS + 1, True, (["Xid"], [])),
    ],
)
def test_an_old_xid_is_a_fault_only_if_the_gpu_still_shows_it(age, is_confirmed, expected):
    health = read_late(HEALTHY, TIMEOUT, age, is_confirmed=is_confirmed)
    assert (kinds(health), health.xids) == (expected, {119: 1})
    assert all(entry.since == NOW - age for entry in (*health.faults, *health.warnings))


def test_an_xid_that_was_cleared_does_not_come_back_from_the_log():
    assert kinds(read_late(GpuHealth(cleared_at=NOW - 1), TIMEOUT, 5, is_confirmed=True)) == ([], [])


def test_an_xid_that_an_earlier_agent_had_only_gains_its_evidence():
    line = replace(TIMEOUT, evidence="the line", is_duplicate=True)
    faulty = heard(HEALTHY, TIMEOUT)
    assert read_late(faulty, line, 5) == replace(
        faulty, faults=(replace(faulty.faults[0], evidence="the line"),)
    )
    assert read_late(HEALTHY, line, 5).faults == ()


def test_a_warning_can_be_cleared():
    warned = heard(HEALTHY, SWITCH_ERROR)
    assert rules.after_clear_command(warned, [warned.warnings[0].id], {}, NOW).warnings == ()


def test_a_warning_that_only_the_new_agent_heard_survives_an_update():
    assert kinds(gpu_health.merged(HEALTHY, heard(HEALTHY, SWITCH_ERROR))) == ([], ["SXid"])


def test_another_card_has_neither_the_warnings_nor_the_baselines_of_the_last():
    health = replace(heard(HEALTHY, SWITCH_ERROR), gpu_id="old", baselines={"width": 16})
    assert gpu_health.for_gpu(health, "new", "boot") == GpuHealth("new")


def test_warnings_actions_evidence_and_baselines_are_stored(tmp_path):
    health = heard(heard(HEALTHY, SWITCH_ERROR), replace(TIMEOUT, action=Action.REBOOT, evidence="the line"))
    stored = StoredHealth({"slot": replace(health, baselines={"width": 16})})
    file = HealthStore(tmp_path, tmp_path, "node", ["boot"])
    file.write(stored)
    assert file.read() == stored


@pytest.mark.parametrize(
    ("node", "slot", "follows"),
    [("here", "slot", False), ("here", "other", True), ("there", "slot", True), (None, None, True)],
)
def test_a_cards_fault_counts_everywhere_but_where_it_began(node, slot, follows):
    fault = HealthFault("id", FaultKind.XID, "Xid 119", 1, "")
    function = Gpu("nvidia", PciDevice("function", 1), parent="slot")
    stranger = Gpu("nvidia", PciDevice("next", 1), uuid="GPU-2")
    state = NodeState(
        name="here",
        gpus={"nvidia": [GPU, function, stranger]},
        card_faults={"GPU-1": [CardFault(fault, node, slot)]},
    )
    assert state.faults_of(GPU) == state.faults_of(function) == [fault] * follows
    assert state.faults_of(stranger) == []


def test_a_reset_ends_a_fault_from_an_event_unless_the_gpu_still_shows_it():
    faulty = check(heard(HEALTHY, TIMEOUT), ecc_uncorrected=1)
    ids = [fault.id for fault in faulty.faults]
    assert [fault.kind for fault in rules.ended_by_reset(faulty, ids, GPU, {})] == ["Xid"]
    assert rules.ended_by_reset(faulty, ["a later fault"], GPU, {}) == []
    assert rules.ended_by_reset(faulty, ids, GPU, {"recovery_wanted": 1}) == []


def test_an_ignored_xid_covers_a_reset_that_the_driver_asks_for_only_after_the_next_check():
    ignored = heard(HEALTHY, TIMEOUT, config=AgentConfig(ignored_xids=[119]))
    assert check(check(ignored, reset_wanted=0), now=NOW + 5, reset_wanted=1).faults == ()
    much_later = check(check(ignored, now=NOW + 61, reset_wanted=0), now=NOW + 66, reset_wanted=1)
    assert kinds(much_later) == (["ResetRequired"], [])
