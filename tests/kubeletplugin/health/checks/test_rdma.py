"""When an InfiniBand or RoCE port gives a finding."""

from functools import partial

import pytest

from gpuyard.api.health import FaultKind
from gpuyard.domain.links import RdmaPort, RdmaReading
from tests.support.checked_gpu import CheckedGpu

DOWN, DEGRADED = FaultKind.RDMA_PORT_DOWN, FaultKind.RDMA_PORT_DEGRADED
NIC = "0000:19:00.0"


def port(state="ACTIVE", gigabits=None, device="mlx5_0", **counters):
    rate = gigabits or (400 if state == "ACTIVE" else 10)
    ports = [RdmaPort(NIC, device, 1, state, "Polling", rate, counters)]
    return partial(RdmaReading, ports=ports, pci_addresses={NIC})


def test_a_port_that_was_never_active_is_no_finding():
    gpu = CheckedGpu()
    assert gpu.check(rdma=port("DOWN")) == gpu.check(after=86400, rdma=port("DOWN")) == set()
    assert gpu.baselines == {}


def test_a_port_has_four_minutes_to_come_up_after_a_boot_under_any_name():
    gpu = CheckedGpu()
    gpu.check(rdma=port())
    gpu.restart_agent()
    starting = partial(port, "INIT", device="mlx5_3")
    assert (
        gpu.check(rdma=starting(link_downed=0)) == gpu.check(after=239, rdma=starting(link_downed=1)) == set()
    )
    assert gpu.check(after=1, rdma=starting(link_downed=1)) == {DOWN}
    assert gpu.findings[DOWN].evidence == f"mlx5_3 port 1 at {NIC} is INIT (Polling), and was active"


def test_a_lost_link_warns_at_once_and_until_it_has_been_back_for_ten_minutes():
    gpu = CheckedGpu()
    gpu.check(rdma=port(link_downed=0))
    assert gpu.check(rdma=port("DOWN", link_downed=1)) == {DOWN}
    gpu.restart_agent()
    assert gpu.check(rdma=port("DOWN", link_downed=1)) == {DOWN}
    assert gpu.check(after=599, rdma=port(link_downed=1)) == {DOWN}
    assert gpu.check(after=1, rdma=port(link_downed=1)) == set()


def test_a_cleared_port_counts_as_uncabled_until_it_is_active_again():
    gpu = CheckedGpu()
    gpu.check(rdma=port(link_downed=0))
    gpu.check(rdma=port("DOWN", link_downed=1))
    gpu.clear(DOWN)
    assert (
        gpu.check(after=3600, rdma=port("DOWN", link_downed=1))
        == gpu.check(rdma=port(link_downed=1))
        == set()
    )
    assert gpu.check(rdma=port("DOWN", link_downed=2)) == {DOWN}


@pytest.mark.parametrize(("on_bus", "expected"), [({NIC}, set()), (set(), {DOWN})])
def test_a_nic_that_is_no_longer_listed_is_down_only_if_it_has_left_the_bus(on_bus, expected):
    gpu = CheckedGpu()
    gpu.check(rdma=port())
    unlisted = partial(RdmaReading, pci_addresses=on_bus)
    gpu.check(rdma=unlisted)
    assert gpu.check(after=240, rdma=unlisted) == expected


def test_a_port_is_slow_only_against_its_own_past():
    gpu = CheckedGpu()
    assert gpu.check(rdma=port(gigabits=200)) == gpu.check(rdma=port(gigabits=400)) == set()
    assert gpu.check(rdma=port(gigabits=200)) == gpu.check(rdma=port("DOWN")) == {DEGRADED}
    gpu.restart_agent()
    assert gpu.check(rdma=port(gigabits=400)) == set()


@pytest.mark.parametrize(("hours", "expected"), [(5, {DEGRADED}), (7, set())])
def test_three_drops_in_twelve_hours_are_flapping(hours, expected):
    gpu = CheckedGpu()
    found = [gpu.check(after=hours * 3600, rdma=port(link_downed=40 + drops)) for drops in range(4)]
    assert found == [set(), set(), set(), expected]
    assert gpu.check(after=12 * 3600, rdma=port(link_downed=43)) == set()


def test_drops_are_seen_though_the_counter_is_full():
    gpu = CheckedGpu()
    found = [gpu.check(after=30, rdma=port(state, link_downed=255)) for state in ("ACTIVE", "DOWN") * 3]
    assert found == [set()] * 5 + [{DEGRADED}]


def test_a_drop_that_is_both_seen_and_counted_is_one_drop():
    gpu = CheckedGpu()
    for state, count in (("ACTIVE", 0), ("DOWN", 1), ("ACTIVE", 1), ("DOWN", 1), ("ACTIVE", 2)):
        assert DEGRADED not in gpu.check(after=30, rdma=port(state, link_downed=count))


@pytest.mark.parametrize(
    ("counter", "limit"),
    [("symbol_error", 120), ("link_error_recovery", 5), ("port_rcv_errors", 600), ("rnr_nak_retry_err", 0)],
)
def test_only_a_rise_above_the_limit_counts_and_not_an_old_count_or_a_reset(counter, limit):
    gpu = CheckedGpu()
    for count in (65535, 65535, 0, limit):
        assert gpu.check(after=30, rdma=port(**{counter: count})) == set()
    assert gpu.check(after=30, rdma=port(**{counter: limit + 1})) == {DEGRADED}
    assert gpu.findings[DEGRADED].evidence.startswith(
        f"{counter} of mlx5_0 port 1 at {NIC} rose by {limit + 1}"
    )
    assert gpu.check(after=3600, rdma=port(**{counter: limit + 1})) == set()
