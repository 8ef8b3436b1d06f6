"""When a slowdown by the hardware, or the power brake, is a finding."""

import pytest

from gpuyard.api.health import FaultKind
from tests.support.checked_gpu import CheckedGpu

SLOWDOWN, BRAKE = FaultKind.HARDWARE_SLOWDOWN, FaultKind.POWER_BRAKE


@pytest.mark.parametrize("interval", [5, 60, 330])
def test_a_lasting_slowdown_warns_in_its_sixth_minute_at_any_interval(interval):
    gpu = CheckedGpu()
    began = gpu.time + 5
    gpu.check(hardware_slowed=1)
    while not gpu.check(after=interval, hardware_slowed=1, core_clock=345e6):
        assert gpu.time < began + 300
    assert gpu.time >= began + 240
    assert gpu.findings[SLOWDOWN].evidence == "it was slowed in 6 of the last 10 minutes; it is at 345 MHz"


def test_a_slowdown_in_every_other_minute_is_no_finding():
    gpu = CheckedGpu()
    for minute in range(60):
        assert gpu.check(after=60, hardware_slowed=minute % 2) == set()


def test_the_drivers_timer_shows_slowdowns_that_no_check_saw():
    gpu = CheckedGpu()
    found = [gpu.check(after=60, hardware_slowed=0, hardware_slowed_for=9000 + n) for n in range(7)]
    assert found == [set()] * 6 + [{SLOWDOWN}]


def test_a_slowdown_outlasts_the_agent_and_ends_after_ten_quiet_minutes():
    gpu = CheckedGpu()
    gpu.check(hardware_slowed=1)
    assert gpu.check(after=360, hardware_slowed=1) == {SLOWDOWN}
    gpu.restart_agent()
    assert gpu.check(hardware_slowed=0) == {SLOWDOWN}
    assert gpu.check(after=599, hardware_slowed=0) == {SLOWDOWN}
    assert gpu.check(after=1, hardware_slowed=0) == set()


def test_the_power_brake_warns_at_once_even_between_two_checks():
    gpu = CheckedGpu()
    assert gpu.check(power_braked=0, power_braked_for=70) == set()
    assert gpu.check(power_braked=0, power_braked_for=70.001) == set()
    assert gpu.check(power_braked=0, power_braked_for=72.001) == {BRAKE}
    assert gpu.findings[BRAKE].evidence == "the brake was on for 2 s since the last check"
    assert gpu.check(after=600, power_braked=0, power_braked_for=0) == set()


def test_a_cleared_brake_warns_again_only_after_it_has_been_off():
    gpu = CheckedGpu()
    assert gpu.check(power_braked=1) == {BRAKE}
    gpu.clear(BRAKE)
    assert [gpu.check(power_braked=on) for on in (1, 0, 1)] == [set(), set(), {BRAKE}]
