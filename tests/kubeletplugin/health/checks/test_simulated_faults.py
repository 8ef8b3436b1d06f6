"""Each simulated signal reaches its finding, through the NVML process and sysfs."""

from concurrent.futures import Future

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.api.health import FaultKind
from gpuyard.domain.telemetry import Measure
from gpuyard.kubeletplugin.discovery import links
from gpuyard.vendors.hardware.host import Host
from tests.support.checked_gpu import CheckedGpu


@pytest.fixture
def watch(scanner, monkeypatch):
    """Return a function that watches a host. What that returns checks it, and gives each GPU's findings."""

    def read_at_once(read, *arguments):
        done = Future()
        done.set_result(read(*arguments))
        return done

    def start(host, vendor="nvidia"):
        driver = scanner(vendor, host)
        checked = {}

        def check(*, reopen=False):
            if reopen:  # A new NVML process has nothing cached.
                driver.run(driver.backend.release_driver())
            gpus = driver.scan()
            sensors = links.LinkSensors(Host(host.root))
            sensors.add_to({}, gpus, 5)
            samples = sensors.add_to(driver.backend.samples(), gpus, 5)
            for gpu in gpus:
                checked.setdefault(gpu.address, CheckedGpu()).gpu = gpu
            return [checked[gpu.address].apply(samples[gpu.address]) for gpu in gpus]

        return check

    monkeypatch.setattr(links, "start_daemon_thread", read_at_once)
    return start


@pytest.mark.parametrize(
    "faults",
    [
        {
            "aer-correctable=500": None,
            "power-cap,past=500": None,
            "sw-thermal,past=500": None,
            "aer-nonfatal": FaultKind.PCIE_ERRORS,
            "pcie-replays=40": FaultKind.PCIE_REPLAYS,
            "pcie-width=8": FaultKind.PCIE_LINK_NARROW,
            "power-brake": FaultKind.POWER_BRAKE,
            "hw-thermal,past=400": FaultKind.HARDWARE_SLOWDOWN,
            "remap-pending": FaultKind.REMAP_PENDING,
            "remapped-rows=512": FaultKind.MEMORY_WORN,
            "fabric-degraded": FaultKind.FABRIC_DEGRADED,
            "ib-slow": FaultKind.RDMA_PORT_DEGRADED,
            "ib-down": FaultKind.RDMA_PORT_DOWN,
            "aer-fatal": FaultKind.PCIE_FATAL_ERROR,
        },
        {
            "power-brake,past=2": FaultKind.POWER_BRAKE,
            "fabric-unhealthy": FaultKind.FABRIC_UNHEALTHY,
            "ib-flap=3": FaultKind.RDMA_PORT_DEGRADED,
        },
        {"ib-errors=121": FaultKind.RDMA_PORT_DEGRADED},
    ],
)
def test_each_fault_adds_its_finding_to_the_gpus_that_it_concerns(simulate, watch, faults):
    host = simulate("h100:3")
    check = watch(host)
    assert check() == [set(), set(), set()]
    expected = set()
    for fault, kind in faults.items():
        host.fault(SLOTS[0], fault)
        expected |= {kind} - {None}
        # The first two GPUs share a PCIe root, and so their NICs.
        shared = expected & {FaultKind.RDMA_PORT_DOWN, FaultKind.RDMA_PORT_DEGRADED}
        assert check() == [expected, shared, set()], fault


def test_the_signals_that_are_read_once_a_minute(simulate, watch):
    host = simulate("h100:2")
    check = watch(host)
    check()
    for fault in ("nvlink-down=3", "repair-pending", "sram-threshold"):
        host.fault(SLOTS[1], fault)
    assert check(reopen=True) == [
        set(),
        {FaultKind.NVLINK_DOWN, FaultKind.REMAP_PENDING, FaultKind.MEMORY_WORN},
    ]


@pytest.mark.parametrize(
    ("fault", "flags"), [("hw-slowdown", (1, 0)), ("power-brake", (0, 1)), ("power-cap", (0, 0))]
)
def test_a_slowdown_the_brake_and_capping_are_told_apart(simulate, scanner, fault, flags):
    host = simulate("l4")
    host.fault(SLOTS[0], fault)
    (values,) = scanner("nvidia", host).measure()
    assert (values[Measure.HARDWARE_SLOWED], values[Measure.POWER_BRAKED]) == flags


def test_the_driver_says_whether_it_wants_a_reset_or_a_reboot(simulate, scanner):
    host = simulate("h100:3")
    host.fault(SLOTS[0], "xid=119")
    host.fault(SLOTS[1], "xid=119,needs=reboot")
    wanted = [
        (gpu[Measure.RESET_WANTED], gpu[Measure.REBOOT_WANTED]) for gpu in scanner("nvidia", host).measure()
    ]
    assert wanted == [(1, 0), (1, 1), (0, 0)]


def test_an_intel_gpus_link_is_checked_too(simulate, watch):
    host = simulate("b60")
    check = watch(host, "intel")
    assert check() == [set()]
    host.fault(SLOTS[0], "pcie-width=2")
    host.fault(SLOTS[0], "aer-fatal")
    assert check() == [{FaultKind.PCIE_LINK_NARROW, FaultKind.PCIE_FATAL_ERROR}]


def test_a_link_that_sleeps_is_not_down(simulate, watch):
    host = simulate("h100:2")
    check = watch(host)
    check()
    host.fault(SLOTS[0], "nvlink-down=3")
    with host.change() as machine:
        machine.cards[0].nvml["field.165"] = 2
    assert check(reopen=True) == [set(), set()]


@pytest.mark.parametrize(("peer_in_mig_mode", "expected"), [(0, {FaultKind.NVLINK_DOWN}), (1, set())])
def test_a_bridged_gpu_is_not_blamed_for_a_peer_in_mig_mode(simulate, watch, peer_in_mig_mode, expected):
    host = simulate("h100:2")
    with host.change() as machine:
        for card, peer in zip(machine.cards, reversed(machine.cards), strict=True):
            card.nvml |= {"switch_links": 0, "peer.0": peer.address}
    check = watch(host)
    check()
    host.fault(SLOTS[0], "nvlink-down=0")
    with host.change() as machine:
        machine.cards[1].nvml |= {"mig": peer_in_mig_mode, "mig_pending": peer_in_mig_mode}
    assert check(reopen=True) == [expected, set()]
