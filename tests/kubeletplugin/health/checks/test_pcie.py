"""When a PCIe link's findings begin and end."""

from dataclasses import replace
from functools import partial

import pytest

from gpuyard.api.health import Action, FaultKind, Severity
from gpuyard.domain.gpu import OFF_BUS
from gpuyard.domain.links import AerCounters, PcieReading
from tests.support.checked_gpu import ADDRESS, CheckedGpu

FATAL, ERRORS = FaultKind.PCIE_FATAL_ERROR, FaultKind.PCIE_ERRORS
REPLAYS, NARROW = FaultKind.PCIE_REPLAYS, FaultKind.PCIE_LINK_NARROW
PORT = "0000:17:00.0"


def link(card=(0, 0, 0), port=(0, 0, 0), width=16, generation=5):
    """The counts are of fatal, non-fatal and correctable errors."""
    counters = [AerCounters(ADDRESS, *card)] if card else []
    return partial(
        PcieReading, card=counters, port=AerCounters(PORT, *port), width=width, generation=generation
    )


def test_a_fatal_error_is_a_fault_until_a_reboot_has_emptied_the_counters():
    gpu = CheckedGpu()
    assert gpu.check(pcie=link(card=(1, 0, 7))) == {FATAL}
    found = gpu.findings[FATAL]
    assert (found.severity, found.action) == (Severity.FAULT, Action.REBOOT)
    assert found.evidence == f"{ADDRESS} has counted 1 fatal, 0 non-fatal and 7 correctable errors"
    gpu.restart_agent()
    assert gpu.check() == {FATAL}
    assert gpu.check(after=86400, pcie=link(card=(1, 0, 7))) == {FATAL}
    gpu.restart_agent()
    assert gpu.check(pcie=link()) == set()


def test_the_ports_fatal_errors_count_only_since_this_card_came():
    gpu = CheckedGpu()
    assert gpu.check(pcie=link(port=(2, 0, 0))) == set()
    gpu.restart_agent()
    assert gpu.check(pcie=link(card=None, port=(3, 0, 0))) == {FATAL}
    assert PORT in gpu.findings[FATAL].evidence


def test_a_fatal_error_does_not_end_because_the_card_took_its_counters_off_the_bus():
    gpu = CheckedGpu()
    gpu.check(pcie=link(card=(1, 0, 0)))
    gpu.gpu = replace(gpu.gpu, problem=OFF_BUS)
    assert gpu.check(pcie=link(card=None)) == {FATAL}


def test_a_cleared_fatal_error_stays_cleared_and_the_next_one_counts():
    gpu = CheckedGpu()
    gpu.check(pcie=link(card=(2, 0, 0)))
    gpu.clear(FATAL)
    gpu.restart_agent()
    assert gpu.check(pcie=link(card=(2, 0, 0))) == set()
    assert gpu.check(pcie=link()) == set()
    assert gpu.check(pcie=link(card=(1, 0, 0))) == {FATAL}


def test_clean_counters_do_not_end_what_the_kernels_log_has_raised():
    gpu = CheckedGpu()
    for _ in range(3):
        gpu.check(after=7200, pcie=link())
        assert not {FATAL, ERRORS} & gpu.verdicts.keys()


def test_correctable_errors_and_old_nonfatal_ones_are_no_finding():
    gpu = CheckedGpu()
    assert gpu.check(pcie=link(card=(0, 4, 0))) == set()
    assert gpu.check(pcie=link(card=(0, 4, 90_000))) == set()


def test_a_new_nonfatal_error_warns_for_an_hour_which_a_new_agent_starts_again():
    gpu = CheckedGpu()
    gpu.check(pcie=link())
    failed = link(port=(0, 1, 0))
    assert gpu.check(pcie=failed) == {ERRORS}
    assert gpu.findings[ERRORS].severity is Severity.WARNING
    assert gpu.check(after=3599, pcie=failed) == {ERRORS}
    gpu.restart_agent()
    assert gpu.check(pcie=failed) == {ERRORS}
    assert gpu.check(after=3599, pcie=failed) == {ERRORS}
    assert gpu.check(after=1, pcie=failed) == set()


@pytest.mark.parametrize(
    ("pcie", "limit"), [(link(generation=4), 16), (link(), 31), (link(width=8), 16), (None, 62)]
)
def test_the_limit_of_replays_depends_on_the_link(pcie, limit):
    gpu = CheckedGpu()
    assert gpu.check(pcie=pcie, pcie_replays=5000) == set()
    assert gpu.check(pcie=pcie, pcie_replays=5000 + limit) == set()
    assert gpu.check(pcie=pcie, pcie_replays=5001 + limit) == {REPLAYS}
    assert gpu.check(after=599, pcie=pcie, pcie_replays=5001 + limit) == {REPLAYS}
    assert gpu.check(after=1, pcie=pcie, pcie_replays=5001 + limit) == set()


def test_replays_between_two_distant_checks_are_spread_over_the_time():
    gpu = CheckedGpu()
    gpu.check(pcie=link(), pcie_replays=0)
    assert gpu.check(after=600, pcie=link(), pcie_replays=300) == set()
    assert gpu.check(after=600, pcie=link(), pcie_replays=700) == {REPLAYS}


def test_a_link_is_narrow_only_against_its_own_past():
    gpu = CheckedGpu()
    assert gpu.check(pcie=link(width=8)) == set()
    assert gpu.check(pcie=link(width=16)) == set()
    gpu.restart_agent()
    assert gpu.check(pcie=link(width=8)) == {NARROW}
    assert gpu.findings[NARROW].evidence == "the link is x8, and has been x16 in this slot"
    assert gpu.check(pcie=link(width=None)) == {NARROW}
    assert gpu.check(pcie=link(width=16)) == set()


def test_a_cleared_narrow_link_is_the_new_normal():
    gpu = CheckedGpu()
    gpu.check(pcie=link())
    gpu.check(pcie=link(width=8))
    gpu.clear(NARROW)
    assert gpu.check(pcie=link(width=8)) == set()
    assert gpu.check(pcie=link(width=4)) == {NARROW}


def test_another_cards_counter_is_no_rise():
    gpu = CheckedGpu()
    gpu.check(pcie_replays=0)
    gpu.checks.forget(ADDRESS)
    assert gpu.check(pcie_replays=9000) == set()
